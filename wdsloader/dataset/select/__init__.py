"""Which samples of a table a reader takes, and which of their members."""
