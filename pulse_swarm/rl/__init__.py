"""GRPO on transformers causal language models: sampling, scoring and the inner step."""
