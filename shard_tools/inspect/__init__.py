"""The tools that only look at a data set, or at a loader."""
