"""A chmod with a set-id bit never goes on. A directory may have the set-gid bit, so for one the
launcher makes a call of its own.

The path that is read from the command's memory only says what the launcher should try.
"""

import contextlib
import errno
import functools
import re
import stat

from jail.linux import arguments
from jail.linux.arguments import AT_FDCWD
from jail.linux.seccomp import Notification
from jail.protocol.channel import Channel
from jail.protocol.launcher import SetMode
from jail.protocol.spec import Syscalls
from jail.server.gate import Gate

_MODE_ARGUMENT = {"chmod": 1, "fchmod": 1, "fchmodat": 2}
_OWN_DESCRIPTOR = rb"/(?:proc/self|proc/thread-self|dev)/fd/(\d{1,9})"


def add_traps(gate: Gate, launcher: Channel, policy: Syscalls) -> None:
    for name in _MODE_ARGUMENT.keys() - set(policy.deny):
        gate.traps[name] = functools.partial(_chmod, gate, launcher, name)


def _chmod(gate: Gate, launcher: Channel, name: str, call: Notification) -> bool:
    position = _MODE_ARGUMENT[name]
    mode = stat.S_IMODE(call.arguments[position] & 0xFFFF)
    if mode & stat.S_ISUID:
        return False
    with contextlib.suppress(OSError, OverflowError):
        start = AT_FDCWD if name == "chmod" else call.arguments[0] & 0xFFFFFFFF
        path = b"." if name == "fchmod" else arguments.text(call.pid, call.arguments[position - 1])
        if own := re.fullmatch(_OWN_DESCRIPTOR, path):  # As glibc's lchmod does.
            start, path = int(own[1]), b"."
        if not path:
            return False
        whole = arguments.absolute(call.pid, start, path)
        if arguments.error_as_directory(call.pid, whole) != errno.ENOTDIR:
            link = "root" if path.startswith(b"/") else arguments.link_to(start)
            request = SetMode(path, mode)
            return gate.refer(call, launcher, request, may_go_on=False, link=link)
    return False
