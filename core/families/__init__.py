"""The model families. Only their folders know a model; `registry` lists them."""
