"""Where programs listen for TCP: see sock_diag(7). Reading /proc/net/tcp takes milliseconds."""

import contextlib
import os
import struct
from _socket import (  # `socket` is slow to import.
    AF_INET,
    AF_INET6,
    AF_NETLINK,
    IPPROTO_TCP,
    SOCK_RAW,
    SocketType,
    inet_ntop,
)

from jail.linux import netlink

PROTOCOL = 4
_BY_FAMILY, _DUMP, _LISTENING = 20, 0x300, 1 << 10


def addresses(kernel: SocketType, port: int) -> list[str]:
    """Those with a listener on `port`, in the network namespace of this socket of PROTOCOL."""
    found, wanted = [], port.to_bytes(2)
    for family, size in ((AF_INET, 4), (AF_INET6, 16)):
        request = struct.pack("BBxxI2s46x", family, IPPROTO_TCP, _LISTENING, wanted)
        kernel.send(netlink.message(_BY_FAMILY, _DUMP, request))
        for kind, body in list(netlink.waiting(kernel)):
            if kind == _BY_FAMILY:
                found.append(inet_ntop(family, body[8 : 8 + size]).removeprefix("::ffff:"))
            elif family == AF_INET and (code := -struct.unpack_from("i", body)[0]):
                raise OSError(code, os.strerror(code))
    return found


def serves_localhost(port: int) -> bool:
    with (
        contextlib.suppress(OSError),
        contextlib.closing(SocketType(AF_NETLINK, SOCK_RAW, PROTOCOL)) as kernel,
    ):
        return not {"127.0.0.1", "::1", "0.0.0.0", "::"}.isdisjoint(addresses(kernel, port))
    return False
