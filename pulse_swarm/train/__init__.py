"""Training backends: the GRPO loss and the inner optimizer."""
