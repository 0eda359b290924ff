"""The messages that peers exchange, and the rules by which they agree. Nothing here does I/O or reads a clock."""
