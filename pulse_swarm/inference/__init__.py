"""Inference engines: what generates completions."""
