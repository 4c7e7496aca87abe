"""The files of a data set: tars, indexes, manifests and tables."""
