"""Logging a run to TensorBoard and Weights & Biases, under TRL's names."""
