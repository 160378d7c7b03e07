"""A jail's one way out: the proxy, with credentials, ssh and its agent."""
