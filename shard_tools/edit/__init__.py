"""The tools that make a new version of a data set."""
