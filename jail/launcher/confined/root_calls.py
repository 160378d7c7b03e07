"""Making a command's chmod, chown or mkdir as that command's user, unless it would leave a set-id
file or another user's directory on the host. Each acts on the descriptor that was checked.
"""

import errno
import os
import stat

from jail.linux import files, proc
from jail.linux.descriptors import close_all, closing
from jail.linux.identities import acting_as
from jail.protocol.channel import reply
from jail.protocol.launcher import Assisted, ChangeFile

_TO_CHMOD = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


def answer(request: ChangeFile, fds: list[int]) -> None:
    code = 0
    try:
        link, ids = f"/proc/{request.caller}/{request.start}", proc.file_ids(request.caller)
        os.umask(proc.umask(request.caller))
        flags = _TO_CHMOD if request.change == "chmod" and not request.path else os.O_PATH
        with closing(os.open(link, flags)) as start, acting_as(ids if any(ids[:2]) else None):
            if request.change == "mkdir":
                make_directory(request.path, request.values[0], start)
            else:
                (_chmod if request.change == "chmod" else _chown)(request, start)
    except OSError as error:
        code = error.errno or errno.EPERM
    reply(fds[0], Assisted(code))
    close_all(fds[1:])


def _is_jails_own(fd: int) -> bool:
    """The image's is the one mount without `nosuid`. Pipes and sockets have none."""
    private = (os.stat(path).st_dev for path in ("/dev/shm", "/dev/pts"))
    return not os.fstatvfs(fd).f_flag & os.ST_NOSUID or os.fstat(fd).st_dev in private


def _opened(request: ChangeFile, start: int, flags: int) -> closing:
    flags |= 0 if request.follows else os.O_NOFOLLOW
    return closing(os.open(request.path, flags, dir_fd=start) if request.path else os.dup(start))


def _chmod(request: ChangeFile, start: int) -> None:
    """On a directory the bits give no rights."""
    with _opened(request, start, _TO_CHMOD) as fd:
        if not (stat.S_ISDIR(os.fstat(fd).st_mode) or _is_jails_own(fd)):
            raise PermissionError(errno.EPERM, "it is the host's")
        os.fchmod(fd, *request.values)


def _chown(request: ChangeFile, start: int) -> None:
    with _opened(request, start, os.O_PATH) as fd:
        if not _is_jails_own(fd):
            raise PermissionError(errno.EPERM, "it is the host's")
        files.change_owner(fd, *request.values)


def make_directory(path: bytes, mode: int, start: int | None = None) -> None:
    """As mkdir(2), but only root makes one in a directory of the host's."""
    above, name = os.path.split(path.rstrip(b"/") or b"/")
    with closing(os.open(above or b".", os.O_PATH | os.O_DIRECTORY, dir_fd=start)) as parent:
        if os.geteuid() == 0 or _is_jails_own(parent):
            os.mkdir(name or b".", mode, dir_fd=parent)
            return
        is_there = os.access(name or b".", os.F_OK, dir_fd=parent, follow_symlinks=False)
    code = errno.EEXIST if is_there else errno.EACCES
    raise OSError(code, os.strerror(code))
