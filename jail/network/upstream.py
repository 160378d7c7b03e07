"""The host's own proxy, named by the caller's environment."""

import base64
import os
import urllib.parse
from typing import NamedTuple

from jail.errors import SetupError
from jail.policy.hosts import Destination


class Upstream(NamedTuple):
    host: str
    port: int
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
    return Upstream(url.hostname, port, [header] if url.username else [])


class Upstreams:
    def __init__(self) -> None:
        self._plain = _parse("http_proxy", "all_proxy")
        self._tunnels = _parse("https_proxy", "all_proxy")
        self._exempt = _variable("no_proxy")[1].lower().replace(",", " ").split()

    def choose(self, destination: Destination, *, tunnel: bool) -> Upstream | None:
        for entry in self._exempt:
            suffix = "." + entry.lstrip("*.")
            if entry == "*" or any(
                f".{n}".endswith(suffix) for n in (destination.host, destination)
            ):
                return None
        return self._tunnels if tunnel else self._plain
