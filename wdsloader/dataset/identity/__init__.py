"""How a sample is known again: by its bytes, by the row of its input, or by a name in a list."""
