"""Fast paths, each beside its torch reference, and the gate that checks them. Imports nothing of core."""
