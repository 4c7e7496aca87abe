"""From the paths, patterns and URLs that a user gave to the shards of one version."""
