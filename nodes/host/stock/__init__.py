"""The trainer's view of ComfyUI's own MODEL, CLIP and VAE."""
