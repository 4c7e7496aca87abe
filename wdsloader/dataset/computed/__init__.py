"""Sets that `precompute` made: what from, and whether they still fit it."""
