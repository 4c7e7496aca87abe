"""Shuffles the checked rows, cuts them into shards, and writes those as a version."""
