"""Opens, probes and hashes each draft once, and keeps the outcome in a spool."""
