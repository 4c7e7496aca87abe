"""How a data set changes.

history     reads the versions, and creates the file of a new one
draft       the next version, while a tool is making it
commit      makes a draft the newest version, also when tools race
claims      reserves the names of tars that are not listed yet
split_rule  holds samples out, at each commit
clean       `versions --clean`, which deletes old versions
garbage     deletes the files that no version needs
"""
