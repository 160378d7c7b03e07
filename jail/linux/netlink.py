"""Messages to and from the kernel: see netlink(7)."""

import os
import struct
from _socket import MSG_DONTWAIT, SocketType  # `socket` is slow to import.
from collections.abc import Iterator

CREATE, APPEND = 0x400, 0x800
_REQUEST, _ERROR, _NESTED = 1, 2, 0x8000
_HEADER, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("HH")


def message(kind: int, flags: int, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEADER.pack(_HEADER.size + len(body), kind, _REQUEST | flags, 0, 0) + body


def attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def attributes(data: bytes) -> dict[int, bytes]:
    found = {}
    while data:
        length, kind = _ATTRIBUTE.unpack_from(data)
        found[kind & ~_NESTED], data = data[_ATTRIBUTE.size : length], data[length + -length % 4 :]
    return found


def waiting(sock: SocketType) -> Iterator[tuple[int, bytes]]:
    """The kind and body of each message that has come."""
    while True:
        try:
            data = sock.recv(1 << 16, MSG_DONTWAIT)
        except BlockingIOError:
            return
        while data:
            length, kind, *_ = _HEADER.unpack_from(data)
            yield kind, data[_HEADER.size : length]
            data = data[length + -length % 4 :]


def perform(sock: SocketType, *messages: bytes) -> None:
    """The kernel acts inside `send`, so any complaint is there when that returns."""
    sock.send(b"".join(messages))
    codes = [-struct.unpack_from("i", body)[0] for kind, body in waiting(sock) if kind == _ERROR]
    if code := next(filter(None, codes), 0):
        raise OSError(code, os.strerror(code))
