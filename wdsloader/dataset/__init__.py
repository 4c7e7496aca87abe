"""Data sets: what is stored, and how it is opened. Nothing here imports torch.

A loader goes through these in order:

    shards     `wl.Shards`, which says what the user asks for
    resolve/   finds the shards that its paths, patterns and URLs stand for
    snapshot   one stored version of one folder
    table      the rows of all those shards, end to end, on top of `stored_rows`
    join       adds the members and columns of other sets to a table
    select/    settles the fields, and which rows are used
    computed/  refuses results of `precompute` that no longer fit their inputs
    open       `Dataset`, which does all of the above, and is what the plan is made from
    gather/    finds where the members of planned rows lie
    watch      notices takedowns while the job runs

The tools also use these:

    format/         reads and writes the files
    stored_members  reads the bytes of chosen samples
    identity/       knows a sample again
    versions/       changes a set
    takedown/       erases removed samples, also from the sets computed from theirs

A row is named by its *place*, which is its number in the table, and which it keeps for life.
"""
