"""`jail ps` and `jail kill`."""
