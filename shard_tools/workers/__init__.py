"""Runs a tool's tasks on local cores, on Ray, or as one job of an array."""
