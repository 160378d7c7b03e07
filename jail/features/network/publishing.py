"""Asking the owner of a running jail to publish a port.

The owner of a jail that may ask listens on an abstract socket. Such a name belongs to a network
namespace, and every jail has its own, so no jail can reach it.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Callable

from jail.errors import JailError, SetupError, host_failures
from jail.policy import schema, values

_PATIENCE, _LONGEST = 5.0, 1 << 16


def _name(jail_id: str) -> str:
    return f"\0jail-publish-{jail_id}"


def _uid_of(peer: socket.socket) -> int:
    return int(struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])


def listen(jail_id: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    listener.bind(_name(jail_id))
    listener.listen()
    return listener


def answer(
    listener: socket.socket, publish: Callable[[int, int], object], ports: dict[int, int]
) -> None:
    """A request is "OUTSIDE PORT", or "?". The answer is `ports` in pairs, or "!" and an error."""
    with contextlib.suppress(OSError), listener.accept()[0] as client:
        if _uid_of(client) not in (0, os.geteuid()):
            return
        client.settimeout(_PATIENCE)
        try:
            if (request := client.recv(64)) != b"?":
                publish(*map(int, request.split()))
            client.send(" ".join(["=", *(f"{own}:{host}" for own, host in ports.items())]).encode())
        except JailError as error:
            client.send(f"!{error}".encode(errors="replace"))


def ask(jail_id: str, ports: tuple[int, int] | None) -> dict[int, int]:
    """`ports` are the host's and the jail's. Returns the host's for each of the jail's."""
    with (
        host_failures("reach the jail"),
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as owner,
    ):
        owner.settimeout(_PATIENCE if ports else 0.5)
        try:
            owner.connect(_name(jail_id))
        except ConnectionRefusedError:
            raise SetupError(
                "only a running jail that may ask (--ask, or an agent profile) takes new ports; "
                "start it again with --publish"
            ) from None
        if os.geteuid() not in (0, _uid_of(owner)):
            raise SetupError("that jail is another user's")
        owner.send("{} {}".format(*ports).encode() if ports else b"?")
        said = owner.recv(_LONGEST).decode(errors="replace")
    if not said.startswith("="):
        raise SetupError(said[1:] or "the jail has ended")
    pairs = (pair.partition(":") for pair in said.split()[1:])
    return {int(own): int(host) for own, _, host in pairs}


def publish(jail_id: str, given: int | str) -> tuple[int, int]:
    """`given` is `[OUTSIDE:]PORT`. Returns the host's port and the jail's."""
    ports = str(schema.checked(values.published_port, given, "publish")).split(":")
    own = int(ports[-1])
    return ask(jail_id, (int(ports[0]), own))[own], own
