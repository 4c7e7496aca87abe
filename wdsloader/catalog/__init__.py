"""A loader's data sets: opens them, measures them for the plan, and requests their samples."""
