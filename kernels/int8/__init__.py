"""A linear layer in int8 arithmetic: inputs are scaled token by token, and weights row by row or as a whole."""
