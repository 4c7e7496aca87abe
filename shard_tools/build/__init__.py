"""`wdsloader build`.

    input -> streams of rows -> one mapping -> drafts -> spools -> shards

`inputs/` turns tables, folders, tars and Python's dicts into rows, and finds the files that they
name. `roles` chooses the mapping from the options and the `presets`, and `mapping` applies it.
Whatever is in doubt is raised as `Unclear`, which `suggest` turns into a command to copy.

`write/` checks each draft once and keeps it in a spool. The shuffle and the cuts are made from the
spools' records, so a shard is a plain copy that any worker, job or later run makes the same.
"""
