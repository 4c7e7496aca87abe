"""A folder of loose files as rows."""
