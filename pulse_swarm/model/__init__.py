"""Loading a transformers model, its forward pass, and log-probs."""
