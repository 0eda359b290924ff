"""pulse-node: the trainer and rollout roles."""
