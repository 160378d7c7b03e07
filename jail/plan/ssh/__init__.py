"""What ssh finds in a jail: its way out, and what the caller lends it."""
