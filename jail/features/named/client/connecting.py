"""A client's half of the handshake that storage/names.py describes."""

import _socket
import os

from jail import interrupts, version
from jail.errors import NotRunningError, SetupError, host_failures
from jail.features.named.storage import names
from jail.linux import proc
from jail.linux.descriptors import closing, poller
from jail.protocol.channel import Channel, integers, rights
from jail.protocol.message import VersionMismatch

_PATIENCE = 10.0
_PAUSE, _ATTEMPTS = 0.02, 3000  # A minute.


def not_running(name: str) -> SetupError:
    return NotRunningError(
        f"no jail named {name} is running; see `jail ps`, or `jail start --help`"
    )


def connect(name: str) -> tuple[Channel, int]:
    """Returns a channel to the owner of the named jail, and the owner's pid."""
    with host_failures(f"connect to the jail {name}"):
        channel = Channel(_socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET))
        try:
            channel.socket.settimeout(_PATIENCE)
            pid = _shake_hands(channel.socket, name)
            channel.socket.settimeout(None)
        except BaseException:
            channel.close()
            raise
    return channel, pid


def reach_owner(socket: _socket.socket, name: str) -> bool:
    """Connect, after waiting for an owner that is starting or ending. False if there is none."""
    for _ in range(_ATTEMPTS):
        try:
            with closing(os.open(names.directory(), os.O_PATH | os.O_DIRECTORY)) as directory:
                socket.connect(names.socket_path(directory, name))
                return True
        except (FileNotFoundError, ConnectionRefusedError):
            from jail.features.named.storage import claim

            if not claim.is_held(name):
                return False
        interrupts.wait(poller(), _PAUSE)
    raise SetupError(f"the jail {name} is still starting or ending; `jail stop {name}` ends it")


def _shake_hands(socket: _socket.socket, name: str) -> int:
    try:
        pid = _meet_owner(socket, name)
        with closing(os.open("/proc/self/ns/pid", os.O_RDONLY)) as namespace:
            socket.sendmsg([names.HELLO], rights([namespace]), _socket.MSG_NOSIGNAL)
        if socket.recv(64) != names.WELCOME:
            raise _refused(name)
    except (FileNotFoundError, ConnectionError):
        raise not_running(name) from None
    except TimeoutError:
        raise SetupError(
            f"the owner of the jail {name} did not answer in {_PATIENCE:.0f} s; "
            f"`jail stop {name}` ends it"
        ) from None
    return pid


def _meet_owner(socket: _socket.socket, name: str) -> int:
    """Our namespace's descriptor is our proof, so a jailed impostor must never be sent it."""
    socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    if not reach_owner(socket, name):
        raise not_running(name)
    banner, ancillary, _, _ = socket.recvmsg(64, _socket.CMSG_SPACE(12))
    socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 0)
    if not banner:
        raise not_running(name)
    pid, uid, _ = integers(ancillary, _socket.SCM_CREDENTIALS)
    if not pid or uid != os.getuid() or len(proc.pids(pid)) != len(proc.pids("self")):
        raise _refused(name)
    if banner.split()[:2] != names.BANNER.split()[:2]:
        release = banner.rpartition(b" ")[2].decode(errors="replace")
        raise VersionMismatch(
            f"the jail {name} was started by jail {release!a}, whose protocol differs from that of "
            f"this jail {version.VERSION}; run `jail stop {name}` and start it again"
        )
    return pid


def _refused(name: str) -> SetupError:
    return SetupError(
        f"cannot use the jail {name}: a client and the owner must be the same user, and in the "
        "same pid namespace, so neither can be inside a jail or another container"
    )
