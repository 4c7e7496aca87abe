"""`wdsloader audit`: measures how each target sits on its source, and finds copies."""
