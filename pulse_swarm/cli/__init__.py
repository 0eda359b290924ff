"""The pulse-swarm command, and what all three commands share. Importing any of it does not import torch."""
