"""Compare Checkpoints: one grid of a run's LoRAs beside the base model."""
