"""The launcher's chmod for a command. Unlike a command's own, it may carry the set-gid bit."""

import errno
import os
import stat

from jail.linux.descriptors import close_all
from jail.protocol.channel import reply
from jail.protocol.launcher import Assisted, SetMode


def chmod(request: SetMode, fds: list[int]) -> None:
    """With the final slash the kernel itself refuses all but a directory, so nothing can race."""
    code = 0
    try:
        os.chmod(request.path + b"/", request.mode & ~stat.S_ISUID, dir_fd=fds[1])
    except OSError as error:
        code = errno.EPERM if error.errno == errno.ENOTDIR else error.errno or errno.EPERM
    reply(fds[0], Assisted(code))
    close_all(fds[1:])
