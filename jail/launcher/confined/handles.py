"""The file calls that the confined launcher makes for the owner.

It has a command's mounts, identity and Landlock rules, so the kernel decides each open exactly as
it would for a command. Being outside the pid namespace, it has no /proc/self to be led to.
"""

import contextlib
import errno
import os
import socket
import stat

from jail.launcher.confined import root_calls
from jail.linux import terminals
from jail.linux.descriptors import close_all
from jail.linux.identities import acting_as
from jail.protocol.channel import reply
from jail.protocol.client import Done, FileCall, NewTerminal, OpenFile, Value
from jail.protocol.launcher import CallFailed, OpenSocket
from jail.protocol.message import Message

REQUESTS = (FileCall, OpenFile, NewTerminal, OpenSocket)
_NEVER_WAIT = os.O_NONBLOCK | os.O_NOCTTY


def answer(request: Message, fds: list[int]) -> None:
    result: Message = Done()
    opened: list[int] = []
    try:
        with acting_as(request.ids if isinstance(request, FileCall | OpenFile) else None):
            if isinstance(request, FileCall):
                result = Value(_call(request))
            else:
                opened = _open(request)
    except OSError as error:
        result = CallFailed(error.errno or errno.EINVAL)
    except RecursionError:  # From making parents.
        result = CallFailed(errno.ENAMETOOLONG)
    reply(fds[0], result, opened)
    close_all(opened)


def _call(request: FileCall) -> object:
    path = request.path
    os.umask(request.umask)
    match request.call:
        case "stat" | "lstat":
            found = os.stat(path, follow_symlinks=request.call == "stat")
            text = os.readlink(path) if stat.S_ISLNK(found.st_mode) else None
            return found.st_mode, found.st_size, found.st_mtime, text, found.st_uid, found.st_gid
        case "mode":
            return os.stat(path).st_mode if os.path.exists(path) else None
        case "identity":
            found = os.stat(path)
            return found.st_dev, found.st_ino
        case "mkdir":
            _make_directory(request, path)
        case "makedirs":
            _make_directory(request, path, with_parents=True)
        case "rmdir":
            os.rmdir(path)
        case "unlink":
            os.unlink(path)
        case "rename":
            os.rename(path, request.other)
        case "chmod":  # The gate lets the launcher through, so it must leave out set-id bits.
            os.chmod(path, int(request.other, 8) & 0o777)
        case "utime":
            os.utime(path, (float(request.other),) * 2)
        case "symlink":
            os.symlink(request.other, path)
    return None


def _make_directory(request: FileCall | OpenFile, path: str, with_parents: bool = False) -> None:
    if with_parents and not os.path.exists(parent := os.path.dirname(path.rstrip("/")) or "/"):
        with contextlib.suppress(FileExistsError):
            _make_directory(request, parent, with_parents)
    if request.ids:  # The gate lets the launcher through.
        root_calls.make_directory(os.fsencode(path), 0o777)
    else:
        os.mkdir(path)


def _open(request: Message) -> list[int]:
    match request:
        case OpenFile(purpose="read"):
            return [_regular(os.open(request.path, os.O_RDONLY | _NEVER_WAIT))]
        case OpenFile(purpose="write"):
            os.umask(request.umask)
            if not os.path.lexists(parent := os.path.dirname(request.path)):
                with contextlib.suppress(FileExistsError):
                    _make_directory(request, parent, with_parents=True)
            return [_regular(os.open(request.path, os.O_WRONLY | os.O_CREAT | _NEVER_WAIT, 0o666))]
        case OpenFile(purpose="list"):
            return [os.open(request.path, os.O_RDONLY | os.O_DIRECTORY)]
        case NewTerminal():
            return terminals.open_pair()
        case OpenSocket():
            return [socket.socket(request.family).detach()]
    raise OSError(errno.ENOSYS, "unknown request")


def _regular(fd: int) -> int:
    mode = os.fstat(fd).st_mode
    if not stat.S_ISREG(mode):
        os.close(fd)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.ENXIO, "not a regular file")
    return fd
