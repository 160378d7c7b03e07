"""The launcher's chmod for a command. Unlike a command's own, it may carry a set-id bit."""

import errno
import os
import stat

from jail.linux import proc
from jail.linux.descriptors import close_all, closing
from jail.linux.identities import acting_as
from jail.protocol.channel import reply
from jail.protocol.launcher import Assisted, SetMode


def chmod(request: SetMode, fds: list[int]) -> None:
    code = 0
    try:
        if request.caller is None:
            _of_a_directory(request, fds[1])
        else:
            _in_the_image(request, request.caller)
    except OSError as error:
        code = error.errno or errno.EPERM
    reply(fds[0], Assisted(code))
    close_all(fds[1:])


def _of_a_directory(request: SetMode, start: int) -> None:
    """With the final slash the kernel itself refuses all but a directory, so nothing can race."""
    try:
        os.chmod(request.path + b"/", request.mode & ~stat.S_ISUID, dir_fd=start)
    except NotADirectoryError:
        raise PermissionError from None


def _in_the_image(request: SetMode, caller: int) -> None:
    """The image's is the one mount without `nosuid`. On a directory the bits give no rights."""
    with closing(os.open(request.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)) as fd:
        if os.fstatvfs(fd).f_flag & os.ST_NOSUID and not stat.S_ISDIR(os.fstat(fd).st_mode):
            raise PermissionError
        ids = proc.file_ids(caller)
        with acting_as(ids if ids[0] else None):
            os.fchmod(fd, request.mode)
