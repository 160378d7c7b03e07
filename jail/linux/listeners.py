"""Where programs listen for TCP, by the kernel's tables."""

import contextlib
import sys
from _socket import AF_INET, AF_INET6, inet_ntop  # `socket` is slow to import.
from collections.abc import Iterator

_LISTENING = "0A"


def addresses(port: int, pid: int | str = "self") -> Iterator[str]:
    """Those with a listener on `port`, in the network namespace of `pid`."""
    for table, family in (("tcp", AF_INET), ("tcp6", AF_INET6)):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/net/{table}") as rows:
            next(rows)
            for _, local, _, state, *_ in map(str.split, rows):
                if state != _LISTENING:  # Listeners come first.
                    break
                words, _, number = local.partition(":")
                if int(number, 16) == port:
                    parts = (int(words[at : at + 8], 16) for at in range(0, len(words), 8))
                    packed = b"".join(part.to_bytes(4, sys.byteorder) for part in parts)
                    yield inet_ntop(family, packed).removeprefix("::ffff:")


def serves_localhost(port: int) -> bool:
    return not {"127.0.0.1", "::1", "0.0.0.0", "::"}.isdisjoint(addresses(port))
