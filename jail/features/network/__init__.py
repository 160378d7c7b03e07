"""A jail's one way out: the proxy, with credentials, ssh and its agent.

The proxy and the gateway use sockets that the launcher opened in the jail's network namespace, so
they need no helper inside, no port on the host and no `nft`.
"""
