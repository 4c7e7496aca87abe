"""Reads what the user gave to `build`: tables, folders, archives and tars."""
