"""The proxy on the host that is a jail's single way out. Private."""
