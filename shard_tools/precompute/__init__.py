"""`precompute`: a data set goes through the user's encoder, and the results become a new set.

precompute  one rank's call from start to end
origin      the data, and the record that a computed set keeps of it
inventory   what the output folder holds, what is left to do, and each rank's share
spot_check  notices other weights or code, with `comparing`
batches     calls the encoder on the loader's batches, after `unpadding`
results     what the encoder returns, as files
chunks      some samples of one shard, with their variants, texts and stamps
parts       the tars that a rank writes, each with a receipt
publishing  the version that lists them
"""
