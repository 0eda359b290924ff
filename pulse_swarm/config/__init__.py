"""Settings, run files and resource estimates."""
