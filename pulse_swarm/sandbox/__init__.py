"""Confines text that a model, a stranger or a run's organiser wrote. See docs/sandbox.md."""
