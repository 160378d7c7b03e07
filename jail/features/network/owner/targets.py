"""Where an HTTP request says that it is going. No network I/O."""

import re

import h11

from jail.features.network.owner.connector import Refused
from jail.policy.hosts import Destination

ANOTHER_NAME = "connect to the name that you mean; that one must be allowed itself"
_URL = re.compile(rb"(https?)://([^/?#@]+)([/?].*)?", re.I)


def whole_url(request: h11.Request) -> tuple[Destination, bool, bytes]:
    """The server, whether it speaks TLS, and the path as it expects it (RFC 9112, 3.2)."""
    if not (url := _URL.fullmatch(request.target)):
        raise ValueError("this is a proxy: send a whole http:// or https:// URL, or use CONNECT")
    scheme, authority, path = url.groups(b"")
    if not path and request.method == b"OPTIONS":
        path = b"*"
    elif not path.startswith(b"/"):
        path = b"/" + path
    is_https = scheme.lower() == b"https"
    return Destination.parse(authority.decode(), 443 if is_https else 80), is_https, path


def checked_host(request: h11.Request, destination: Destination) -> tuple[bytes, bytes]:
    given = dict(request.headers).get(b"host", str(destination).encode())
    named = Destination.parse(given.decode(), destination.port)
    if not named.is_same_server(destination):
        raise Refused(destination, f"the Host header is {named}", ANOTHER_NAME)
    return b"Host", given
