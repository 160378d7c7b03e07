"""Changes that a jail made to a copy-on-write workspace, kept for review."""
