"""The demos, and the generated shapes that the tiny models know."""
