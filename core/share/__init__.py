"""Exporting, merging and inspecting LoRA files, without their model."""
