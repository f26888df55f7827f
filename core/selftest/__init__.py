"""Self-Test: each fast path against its reference, on the user's own device."""
