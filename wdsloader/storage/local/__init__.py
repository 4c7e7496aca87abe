"""Files on a disk or a network mount."""
