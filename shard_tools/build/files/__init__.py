"""Finds the files that rows name: on disk, in a bucket or inside archives."""
