"""What a run is made of: its settings, data and model, and the files that hold them."""
