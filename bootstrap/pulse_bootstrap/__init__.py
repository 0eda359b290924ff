"""pulse-bootstrap: an entry point to a run, and the home of its dashboard."""
