"""The fork server. Private."""
