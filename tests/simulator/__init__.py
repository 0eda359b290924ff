"""A whole swarm in one thread, on a simulated clock. One seed decides everything.

The nodes are the production roles, unchanged. Only the network, the disk, the compute thread and the
arithmetic are stand-ins. `python -m simulator SEED` from `tests` prints the story of a seed.
"""
