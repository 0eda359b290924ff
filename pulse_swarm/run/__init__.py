"""What a run is made of: the files that name its settings, data and model, and its export."""
