"""What lies in the folder `_wdsloader`, beside a set's tars."""

OWN_FOLDER = "_wdsloader"
VERSIONS = f"{OWN_FOLDER}/versions"
TABLES = f"{OWN_FOLDER}/tables"
CLAIMS = f"{OWN_FOLDER}/claims"  # names of tars that tools have reserved
STAGED = f"{OWN_FOLDER}/staged"  # files that a purge is about to copy over others
COMPUTED = f"{OWN_FOLDER}/computed"  # where the sets lie that were computed from this one
RECEIPTS = f"{OWN_FOLDER}/precompute"  # of the parts that `precompute` has not listed yet
