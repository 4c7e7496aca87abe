"""`precompute`: a data set goes through the user's encoder, and the results become a new set.

encoding    `precompute`, and the loop that calls the encoder
inventory   a stamp for what each sample is made from, and each rank's share of the work
results     what the encoder returns, as files
parts       the tars that a rank writes, each with a receipt
ledger      what the output folder holds, and the version that lists it
function    notices that the encoder's code has changed
provenance  what a set records of its recipe and origin
"""
