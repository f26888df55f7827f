"""A backward pass for the host's inference code, and the check that it is right."""
