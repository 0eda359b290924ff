"""Runs reward functions in a child process."""
