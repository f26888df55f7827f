"""The server's side of the dataset view."""
