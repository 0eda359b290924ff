"""Environments: data sets, prompts, and the processes that compute rewards."""
