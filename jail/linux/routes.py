"""Addresses and routes of a network namespace's `lo`: see rtnetlink(7)."""

import struct
from _socket import AF_INET, AF_INET6, SocketType, inet_pton  # `socket` is slow to import.

from jail.linux import netlink

_LO = 1
_NEW_ADDRESS, _LOCAL, _NO_DUPLICATE_CHECK = 20, 2, 2
_NEW_ROUTE, _DEVICE, _SOURCE = 24, 4, 7
_MAIN_TABLE, _STATIC, _UNICAST_ROUTE, _LOCAL_ROUTE = 254, 4, 1, 2


def packed(address: str) -> tuple[int, bytes]:
    """Its family, and its bytes."""
    family = AF_INET6 if ":" in address else AF_INET
    return family, inet_pton(family, address)


def add_address(sock: SocketType, address: str) -> None:
    family, raw = packed(address)
    head = struct.pack("BBBBI", family, len(raw) * 8, _NO_DUPLICATE_CHECK, 0, _LO)
    body = head + netlink.attribute(_LOCAL, raw)
    netlink.perform(sock, netlink.message(_NEW_ADDRESS, netlink.CREATE, body))


def add_default(sock: SocketType, source: str) -> None:
    """Send all traffic of `source`'s family to `lo`. IPv6 takes only a local route there."""
    family, raw = packed(source)
    kind = _UNICAST_ROUTE if family == AF_INET else _LOCAL_ROUTE
    body = struct.pack("8BI", family, 0, 0, 0, _MAIN_TABLE, _STATIC, 0, kind, 0)
    body += netlink.attribute(_DEVICE, struct.pack("I", _LO))
    body += netlink.attribute(_SOURCE, raw) if family == AF_INET else b""
    netlink.perform(sock, netlink.message(_NEW_ROUTE, netlink.CREATE, body))
