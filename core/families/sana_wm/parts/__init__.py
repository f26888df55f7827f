"""SANA-WM's networks, and the files that hold them."""
