"""Skipping denoising steps. `policy` says when to compute; `magcache` and `forecast` say what stands in."""
