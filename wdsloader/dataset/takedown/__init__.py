"""What follows once `remove` has marked samples as taken down.

purge           erases them from a set's folder, with the help of the next three
tars            copies a tar without them
old_tables      blanks them in the tables of earlier versions
unlisted_parts  finds them among results of `precompute` that no version lists yet
computed_sets   carries the takedown, and the purge, into the sets computed from this one
"""
