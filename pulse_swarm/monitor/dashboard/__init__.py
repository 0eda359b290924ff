"""What a run reports: the live page, /api/v1/state, /metrics, and experiment trackers."""
