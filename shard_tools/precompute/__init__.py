"""`precompute`: a data set goes through the user's encoder, and the results become a new set.

encoding    `precompute`: one rank's call from start to end
source      the data, and the record that a computed set keeps of it
ledger      what the output folder holds, what is left to do, and each rank's share
spot_check  notices other weights or code, with `comparing`
batches     calls the encoder on the loader's batches, after `unpadding`
results     what the encoder returns, as files
runs        a sample's variants, texts and stamps, gathered for storing
parts       the tars that a rank writes, each with a receipt
publishing  the version that lists them
"""
