"""Walks through a picture with SANA-WM, which is called directly: one world model is too few to shape an interface."""
