"""The live page, /api/v1/state and /metrics."""
