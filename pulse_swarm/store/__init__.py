"""What a process keeps on disk. See docs/formats.md."""
