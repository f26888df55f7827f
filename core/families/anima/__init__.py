"""Anima: a Cosmos DiT with a text adapter, Qwen3 and the Qwen-Image VAE."""
