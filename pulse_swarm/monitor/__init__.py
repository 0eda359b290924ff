"""Monitoring: the event log, the dashboard and experiment trackers."""
