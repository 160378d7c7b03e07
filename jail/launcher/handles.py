"""Descriptors that the confined launcher opens for the caller.

It has a command's mounts, identity and Landlock rules, so the kernel decides each open exactly as
it would for a command. Being outside the pid namespace, it has no /proc/self to be led to.
"""

import errno
import os
import socket
import stat
from collections.abc import Callable
from typing import Any

from jail.protocol import wire

_NEVER_WAIT = os.O_NONBLOCK | os.O_NOCTTY


def _regular(fd: int) -> list[int]:
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        os.close(fd)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.ENXIO, "not a regular file")
    return [fd]


def _read(path: str) -> list[int]:
    return _regular(os.open(path, os.O_RDONLY | _NEVER_WAIT))


def _write(path: str) -> list[int]:
    if not os.path.lexists(parent := os.path.dirname(path)):
        os.makedirs(parent, exist_ok=True)
    return _regular(os.open(path, os.O_WRONLY | os.O_CREAT | _NEVER_WAIT, 0o666))


def _list(path: str) -> list[int]:
    return [os.open(path, os.O_RDONLY | os.O_DIRECTORY)]


def _terminal(_: None) -> list[int]:
    return list(os.openpty())


_OPENERS: dict[str, Callable[[Any], list[int]]] = {
    "read": _read,
    "write": _write,
    "list": _list,
    "terminal": _terminal,
    "socket": lambda family: [socket.socket(family).detach()],
}


def answer(channel: socket.socket, kind: str, argument: Any) -> None:
    try:
        fds = _OPENERS[kind](argument)
    except OSError as error:
        wire.offer(channel, ("failed", error.errno))
    except RecursionError:
        wire.offer(channel, ("failed", errno.ENAMETOOLONG))
    else:
        wire.offer(channel, ("opened", None), fds)
        wire.close_all(fds)
