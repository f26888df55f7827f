"""Skipping denoising steps. `run` drives the three methods: `adaptive`, `forecast` and `magcache`."""
