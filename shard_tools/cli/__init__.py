"""The `wdsloader` command: its flags, and what it prints."""
