"""Our families as the cache and the trainer see them, and the one way from a dataset to a LoRA."""
