"""Camera paths, and what the DiT is told of them."""
