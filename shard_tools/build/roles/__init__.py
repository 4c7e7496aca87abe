"""Chooses which column fills which member: by options, presets and names, or not at all."""
