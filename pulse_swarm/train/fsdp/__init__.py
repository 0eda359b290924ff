"""One trainer on several devices, sharded with FSDP2. Rank 0 is the peer, and the other ranks do as it says."""
