"""Jails that outlive their caller: `jail start`, `exec` and `stop`."""
