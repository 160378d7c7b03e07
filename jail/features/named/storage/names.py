"""How a named jail is found. Every release keeps this, so that `jail stop` works across versions.

    STATE/named/NAME.lock   Holds the jail's id. Its owner has a POSIX write lock on it for life,
                            and ends on SIGTERM.
    STATE/named/NAME.sock   A SOCK_SEQPACKET socket. The owner speaks first, with the text
                            `jail PROTOCOL RELEASE`.

After that the client sends HELLO with a descriptor of its pid namespace, and the owner answers
WELCOME or hangs up. Only then does either side decode a message.
"""

import os

from jail import places, version
from jail.errors import ProfileError
from jail.protocol.message import VERSION

BANNER = f"jail {VERSION} {version.VERSION}".encode()
HELLO, WELCOME = b"hello", b"welcome"
_LONGEST = 64


def checked(name: object) -> str:
    if (
        isinstance(name, str)
        and len(name) <= _LONGEST
        and name.isascii()
        and name[:1].isalnum()
        and all(c.isalnum() or c in "._-" for c in name)
    ):
        return name
    raise ProfileError(
        f"{name!r:.100} cannot name a jail: use up to {_LONGEST} letters, digits, '.', '_' and '-',"
        " starting with a letter or digit"
    )


def directory() -> str:
    return os.path.join(places.state_dir(), "named")


def lock_path(name: str) -> str:
    return f"{directory()}/{checked(name)}.lock"


def socket_path(directory_fd: int, name: str) -> str:
    """By way of a descriptor, since a socket's path may have only 107 bytes."""
    return f"/proc/self/fd/{directory_fd}/{checked(name)}.sock"
