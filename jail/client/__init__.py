"""Using a jail: commands and files. Private."""
