"""The host's own proxy, named by the caller's environment."""

import base64
import ipaddress
import os
import urllib.parse
from typing import NamedTuple

from jail.errors import SetupError
from jail.policy.hosts import Destination, address_of


class Upstream(NamedTuple):
    server: Destination
    headers: list[tuple[bytes, bytes]]


def _variable(*names: str) -> tuple[str, str]:
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next(((name, os.environ[name]) for name in spellings if os.environ.get(name)), ("", ""))


def _parse(*names: str) -> Upstream | None:
    name, value = _variable(*names)
    if not value:
        return None
    try:
        url = urllib.parse.urlsplit(value if "://" in value else f"http://{value}")
        port = url.port or 80
    except ValueError:
        raise SetupError(f"${name} is not a URL") from None
    if url.scheme != "http" or not url.hostname:  # Ignoring it would bypass the host's proxy.
        raise SetupError(f"${name} is not an http:// proxy, the only kind that jail can chain to")
    login = urllib.parse.unquote_to_bytes(f"{url.username}:{url.password or ''}")
    header = (b"Proxy-Authorization", b"Basic " + base64.b64encode(login))
    return Upstream(Destination(url.hostname, port), [header] if url.username else [])


def _exempts(entry: str, destination: Destination) -> bool:
    """As in curl and Go, a range in `no_proxy` matches an address, not a name that leads there."""
    try:
        addresses = ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        suffix = "." + entry.lstrip("*.")
        return entry == "*" or any(
            f".{n}".endswith(suffix) for n in (destination.host, destination)
        )
    address = address_of(destination.host)
    return address is not None and address in addresses


class Upstreams:
    def __init__(self) -> None:
        self._plain = _parse("http_proxy", "all_proxy")
        self._tunnels = _parse("https_proxy", "all_proxy")
        self._exempt = _variable("no_proxy")[1].lower().replace(",", " ").split()

    def choose(self, destination: Destination, *, tunnel: bool) -> Upstream | None:
        if any(_exempts(entry, destination) for entry in self._exempt):
            return None
        return self._tunnels if tunnel else self._plain
