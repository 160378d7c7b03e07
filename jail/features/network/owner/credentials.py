"""Putting real credentials into requests. No network I/O."""

import base64
import binascii
import os
from collections.abc import Sequence
from typing import NamedTuple

from jail.errors import ProfileError
from jail.features.network.plan.logins import Login
from jail.policy.hosts import Destination, Pattern
from jail.policy.profile import Credential
from jail.policy.profile_files import read_limited

Headers = list[tuple[bytes, bytes]]  # As in fields.py, which is slow to load.
_PRINTABLE = bytes(range(32, 127))


class Secret(NamedTuple):
    placeholder: bytes
    value: bytes
    hosts: tuple[Pattern, ...]
    login: Login | None = None  # Then `logins.add` puts it into requests, and `inject` does not.

    @property
    def masked(self) -> list[bytes]:
        return [text.encode() for text in self.login.masked] if self.login else [self.value]

    def __repr__(self) -> str:
        return f"Secret({self.placeholder!r})"

    def is_for(self, destination: Destination) -> bool:
        return any(pattern.matches(destination) for pattern in self.hosts)

    def is_known_to(self, host: str) -> bool:
        """Whether the host may have been sent the value, on any port."""
        return any(
            pattern.matches(Destination(host, pattern.port or 443)) for pattern in self.hosts
        )


def load(credential: Credential) -> Secret:
    if credential.file:
        value, source = read_limited(credential.file), credential.file
    else:
        value, source = os.environb.get(os.fsencode(credential.env), b""), f"${credential.env}"
    value = value.removeprefix(b"\xef\xbb\xbf").strip()
    if not value:
        raise ProfileError(f"network.credentials: {source} is empty or not set")
    if len(value) > 8192 or value.strip(_PRINTABLE):
        raise ProfileError(f"network.credentials: {source} is not one line that fits in a header")
    return Secret(
        credential.placeholder.encode(), value, tuple(map(Pattern.parse, credential.hosts))
    )


def of_login(login: Login) -> Secret:
    hosts = (Pattern(login.host, login.port),)
    return Secret(login.placeholder.encode(), login.value.encode(), hosts, login)


def _swapped(text: bytes, secrets: Sequence[Secret]) -> bytes:
    for secret in secrets:
        text = text.replace(secret.placeholder, secret.value)
    return text


def _swapped_in_basic(authorization: bytes, secrets: Sequence[Secret]) -> bytes:
    try:
        plain = base64.b64decode(authorization[6:])
    except binascii.Error:
        return authorization
    real = _swapped(plain, secrets)
    return authorization if real == plain else b"Basic " + base64.b64encode(real)


def inject(headers: Headers, secrets: Sequence[Secret]) -> Headers:
    """The headers with real values in place of the placeholders."""
    result, secrets = [], [secret for secret in secrets if not secret.login]
    for name, value in headers:
        if name.lower() == b"authorization" and value[:6].lower() == b"basic ":
            value = _swapped_in_basic(value, secrets)
        result.append((name, value if name.lower() == b"host" else _swapped(value, secrets)))
    return result
