"""Checks of peers' work: audits of rollouts, and checks of all-reduced sums."""
