"""Checks the samples, cuts them into shards, and writes those."""
