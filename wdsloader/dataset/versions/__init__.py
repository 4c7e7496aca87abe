"""How a data set changes: commits, its history, and purges."""
