"""Reads a run's data: from the files that people have to the rows that trainers share."""
