"""`wdsloader build`.

input -> streams of rows -> one mapping -> drafts -> spools -> shards

inputs/    turns tables, folders, tars and Python's dicts into rows
roles/     chooses the mapping from the options, the presets and the columns' names
mapping    makes a draft of each row, by the `selectors`, of its `cells`
files/     finds the files that the drafts name, also inside archives
check/     opens each file once, and keeps the outcome in a spool
write/     shuffles and cuts by the spools' records, so that any worker makes the same shard
advice/    whatever is in doubt is raised as `Unclear`, which becomes a command to copy
"""
