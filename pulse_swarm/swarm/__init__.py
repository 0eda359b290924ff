"""What every role does as a member of a run: admission, membership, blob fetching and chain sync."""
