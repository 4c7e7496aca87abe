"""Users' tables and lists, as they really save them."""
