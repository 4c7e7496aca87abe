"""Which samples make each batch of each rank. It needs only metadata: no I/O, and no torch.

`planner` is the way in, and `inputs` has what it is given. It plans one round after another
(`steps`), and a `round` goes through these in order:

    quotas     how many samples it takes of each data set, by their `shares`
    queue      each set's first undelivered samples, in the `order` of its pass
    windows    shuffles those of each node
    buckets    cuts them into `batches` of like shapes, or `packing` into sequences, by `costs`
    dealing    gives the batches to steps and ranks

To resume, it needs these:

    progress   what has been delivered of a data set, as `spans`
    position   where a run stands
    state      a position as text
    resuming   matches a state to today's data and options
"""
