"""`jail prune`."""
