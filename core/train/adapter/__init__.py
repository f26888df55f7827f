"""What a run trains: its layers, its factors and their start."""
