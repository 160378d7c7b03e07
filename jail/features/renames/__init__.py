"""Help for two renames that mounts refuse: of a directory in an overlay, and of git's config."""
