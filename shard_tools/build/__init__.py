"""`wdsloader build`.

    recognition -> drafts -> finder -> spools -> accounting -> cuts -> shards -> edition

Tables, folders and tars all become drafts, and the finder says where the files that they name lie,
in archives too. Each piece of the input is checked once and written to a spool: a record for each
good row, with its bytes unless they lie in a file already. The shuffle and the cuts are made from
the records' sizes, so a shard is a plain copy that any worker, job or later run makes the same.
"""
