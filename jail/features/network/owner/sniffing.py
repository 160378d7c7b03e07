"""What a client's first bytes in a tunnel say about where it means to go. No I/O."""

import re
from collections.abc import Iterator

MAX_HELLO = 1 << 16
_METHOD_START = re.compile(rb"[\w!#$%&'*+.^`|~-]")
_REQUEST_LINE = re.compile(rb"HTTP/\d|^GET\s.*://", re.I)  # The second is HTTP/0.9.
_HTTP2 = b"PRI * HTTP/2.0"
_ALERT, _HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 21, 22, 1, b"\0\0"


class Incomplete(Exception):
    """More bytes are needed."""


def is_http(start: bytes) -> bool:
    """Whether a lenient server could take the first line for an HTTP/1 request."""
    text = start.lstrip()
    if _HTTP2.startswith(text):
        raise Incomplete
    if text.startswith(_HTTP2) or not _METHOD_START.match(text):
        return False
    line, ended, _ = text.partition(b"\n")
    if _REQUEST_LINE.search(line):
        return True
    if ended or b"\0" in line:
        return False
    raise Incomplete


def shortened(start: bytes) -> bytes:
    """As much of an incomplete first line as `is_http` needs in order to go on."""
    text = start.lstrip()
    return text if len(text) < 32 else text[:16] + b"?" + text[-8:]


def is_tls(start: bytes) -> bool:
    """Some servers skip an alert that comes before the hello, and some take any record version."""
    if start[0] in (_ALERT, _HANDSHAKE) and start[5:6] in (b"", b"\x01"):  # A warning or a hello.
        return True
    return 20 <= start[0] <= 24 and start[1:2] in (b"", b"\x03")


def _vector(data: bytes, width: int) -> tuple[bytes, bytes]:
    """Split off a field that is preceded by its length."""
    end = width + int.from_bytes(data[:width])
    if len(data) < end:
        raise ValueError("the TLS hello is malformed")
    return data[width:end], data[end:]


def _tagged_fields(data: bytes, width: int) -> Iterator[tuple[bytes, bytes]]:
    while data:
        kind, (body, data) = data[:width], _vector(data[width:], 2)
        yield kind, body


def _hello(records: bytes) -> bytes:
    """The hello can be split over any number of records."""
    message, at = bytearray(), 0
    while len(message) < 4 or len(message) < 4 + int.from_bytes(message[1:4]):
        end = at + 5 + int.from_bytes(records[at + 3 : at + 5])
        if end > MAX_HELLO or records[at : at + 1] not in (b"", bytes([_HANDSHAKE])):
            raise ValueError("the TLS hello is malformed or too long")
        if len(records) < end:
            raise Incomplete
        message += records[at + 5 : end]
        at = end
    if message[0] != _CLIENT_HELLO:
        raise ValueError("TLS did not begin with a hello")
    return _vector(bytes(message[1:]), 3)[0]


def server_name(records: bytes) -> str | None:
    """The name in a TLS ClientHello. Raises ValueError if that is malformed or ambiguous."""
    rest = _hello(records)[34:]  # Past the version and the random bytes.
    for width in (1, 2, 1):  # Session id, cipher suites, compression methods.
        _, rest = _vector(rest, width)
    extensions = _tagged_fields(_vector(rest, 2)[0] if rest else b"", 2)
    lists = [_vector(body, 2)[0] for kind, body in extensions if kind == _SERVER_NAME]
    names = [name for listed in lists for _, name in _tagged_fields(listed, 1)]
    if len(names) > 1:
        raise ValueError("the TLS hello names several servers")
    return names[0].decode("ascii") if names else None
