"""A small internet in network namespaces, sealed off from the real one. `make lab` runs a swarm across it."""
