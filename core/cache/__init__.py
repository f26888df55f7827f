"""The content-addressed store, its builder and its check."""
