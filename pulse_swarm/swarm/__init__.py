"""What every process does as a member of a run: joining, keeping in touch, fetching, and following the chain."""
