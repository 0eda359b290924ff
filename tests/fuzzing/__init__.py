"""Seeded mutations of valid messages, for every parser that reads a peer's bytes."""
