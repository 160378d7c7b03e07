"""Turning what settings say about a registry's login into a header for the proxy."""

import base64
import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from jail.policy.hosts import Destination

# A shorter secret, such as the password "test", is masked only as part of its header's value.
# On its own it would turn up in packages, and spoil them.
_SHORTEST_MASKED = 12
_URL = re.compile(r"(?is)(?:[a-z]+\+)?([a-z]+)://(?:([^/?#]*)@)?([^/?#]*)(.*)")


class Url(NamedTuple):
    scheme: str
    userinfo: str | None
    host: str  # With the port, if it has one.
    path: str  # With any query.

    @classmethod
    def parse(cls, text: str) -> "Url | None":
        found = _URL.fullmatch(text)
        return cls(found[1].lower(), found[2], found[3], found[4]) if found else None

    @property
    def server(self) -> "Destination":
        from jail.policy.hosts import Destination  # It is slow to load, and only logins need it.

        return Destination.parse(self.host, {"http": 80, "ssh": 22}.get(self.scheme, 443))


class Header(NamedTuple):
    name: str
    value: str
    masked: tuple[str, ...]

    def __repr__(self) -> str:
        return f"Header({self.name!r})"

    @property
    def is_sound(self) -> bool:
        is_line = re.fullmatch(r"[!-~]([ -~]{0,8190}[!-~])?", self.value)
        return bool(is_line and re.fullmatch(r"[A-Za-z0-9-]+", self.name))


def raw(value: str, name: str = "Authorization") -> Header:
    secret = (value := value.strip()).rpartition(" ")[2]
    return Header(name, value, (secret if len(secret) >= _SHORTEST_MASKED else value,))


def bearer(token: str) -> Header:
    return raw(f"Bearer {token.strip()}")


def basic(user: str, password: str) -> Header:
    encoded = base64.b64encode(f"{user}:{password}".encode(errors="surrogateescape")).decode()
    secret = password or user
    alone = [secret] if len(secret) >= _SHORTEST_MASKED and secret.isascii() else []
    return Header("Authorization", f"Basic {encoded}", (encoded, *alone))


def decoded(text: str) -> str:
    return base64.b64decode(text + "==").decode(errors="surrogateescape")


def pair(text: str) -> Header:
    """`user:password`, as it is or in base64."""
    if text.startswith("jail-placeholder-"):  # The proxy puts a profile's credential there.
        return raw(f"Basic {text}")
    user, _, password = (text if ":" in text else decoded(text)).partition(":")
    return basic(user, password)
