"""A run's prompts: from the files that people have to the rows that trainers share."""
