"""From the samples that the plan names to where their members lie."""
