"""The caller's side of a jail: opening one, running commands in it, and closing it. Private."""
