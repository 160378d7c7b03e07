"""`jail profiles import`: other sandboxes' settings as a profile."""
