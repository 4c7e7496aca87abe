"""What the kinds of arrays share: their layout in a batch, their dtypes, and their checks."""
