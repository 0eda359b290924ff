"""Running reward functions, in a process of their own."""
