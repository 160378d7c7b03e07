"""Git in a jail: commits work, and nothing that the host's git runs can be changed."""
