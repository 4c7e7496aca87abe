"""The disk cache that the processes of one machine share."""
