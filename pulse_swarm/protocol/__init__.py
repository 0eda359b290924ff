"""What peers say and how they agree. Nothing here does I/O or reads a clock."""
