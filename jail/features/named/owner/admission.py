"""Who may use a named jail: the owner's half of the handshake in storage/names.py."""

import os
import socket
import struct

from jail.features.named.storage import names
from jail.linux.descriptors import close_all
from jail.protocol.channel import Channel, integers


def greet(client: Channel) -> None:
    client.socket.send(names.BANNER, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def peer(client: Channel) -> tuple[int, int]:
    """The pid and uid of the process that connected."""
    credentials = client.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def admit(client: Channel) -> bool:
    """Read a client's first message, which may be hostile. Raises OSError if it has gone.

    The socket lies where no jail can see it, unless that jail has another state directory. So the
    client also shows a descriptor of our own pid namespace, which no jailed process can get. A
    check by its pid would be open to a race, since pids are reused.
    """
    flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    hello, ancillary, _, _ = client.socket.recvmsg(64, socket.CMSG_SPACE(4), flags)
    fds = integers(ancillary, socket.SCM_RIGHTS)
    try:
        if not hello:
            raise ConnectionResetError
        is_outside = bool(fds) and os.path.samestat(os.fstat(fds[0]), os.stat("/proc/self/ns/pid"))
    finally:
        close_all(fds)
    if hello != names.HELLO or not is_outside or peer(client)[1] != os.geteuid():
        return False
    client.socket.send(names.WELCOME, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    return True
