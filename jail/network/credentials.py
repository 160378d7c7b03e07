"""Putting real credentials into requests, and keeping them out of responses. No network I/O."""

import base64
import binascii
import os
import string
from collections.abc import Iterable
from typing import NamedTuple

from jail.errors import ProfileError
from jail.policy.hosts import Destination, Pattern
from jail.policy.loading import read_limited
from jail.policy.profile import Credential

Headers = list[tuple[bytes, bytes]]

_PRINTABLE = bytes(range(32, 127))
_TOKEN = f"{string.ascii_letters}{string.digits}-._~+/=".encode()


class Secret(NamedTuple):
    placeholder: bytes
    value: bytes
    hosts: tuple[Pattern, ...]

    def __repr__(self) -> str:
        return f"Secret({self.placeholder!r})"

    def is_for(self, destination: Destination) -> bool:
        return any(pattern.matches(destination) for pattern in self.hosts)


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


def _swapped(text: bytes, secrets: Iterable[Secret]) -> bytes:
    for secret in secrets:
        text = text.replace(secret.placeholder, secret.value)
    return text


def inject(headers: Headers, secrets: list[Secret]) -> tuple[Headers, list[bytes]]:
    """The headers with real values, and every spelling of those that an answer must not carry."""
    result, spellings = [], [secret.value for secret in secrets]
    for name, value in headers:
        if name.lower() == b"authorization" and value[:6].lower() == b"basic ":
            try:
                plain = base64.b64decode(value[6:])
            except binascii.Error:
                plain = b""
            if (real := _swapped(plain, secrets)) != plain:
                spellings.append(base64.b64encode(real))
                value = b"Basic " + spellings[-1]
        result.append((name, value if name.lower() == b"host" else _swapped(value, secrets)))
    return result, spellings


class Mask:
    """Stars out secrets in a stream, however it is cut up, without changing its length."""

    def __init__(self, spellings: Iterable[bytes]) -> None:
        self._spellings = sorted(spellings, key=len, reverse=True)
        self._longest = max(map(len, self._spellings), default=0)
        self._alphabet = _PRINTABLE if b"".join(self._spellings).strip(_TOKEN) else _TOKEN
        self._held = b""

    def whole(self, data: bytes) -> bytes:
        for spelling in self._spellings:
            data = data.replace(spelling, b"*" * len(spelling))
        return data

    def feed(self, data: bytes) -> bytes:
        """Holds back an ending that could begin any secret of this length and alphabet.

        The client sees where the stream is cut. If that depended on the value, it could have a
        server repeat its guesses, and learn the value a character at a time.
        """
        data = self.whole(self._held + data)
        earliest = max(0, len(data) - self._longest + 1)
        cut = earliest + len(data[earliest:].rstrip(self._alphabet))
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held
