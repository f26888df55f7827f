"""Reading checkpoints and LoRA files."""
