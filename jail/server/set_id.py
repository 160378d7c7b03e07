"""A chmod with a set-id bit never goes on. In two cases the launcher makes one of its own.

A directory may have the set-gid bit. In a jail with root, a file of the image may have either.
The path that is read from the command's memory only says what the launcher should try.
"""

import contextlib
import errno
import functools
import os
import re
import stat

from jail.linux import arguments, proc, seccomp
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
        gate.traps[name] = functools.partial(_chmod, gate, launcher, policy.root, name)
    if policy.root and policy.ids and "setgroups" not in policy.deny:
        gate.traps["setgroups"] = functools.partial(_set_groups, gate)


def _set_groups(gate: Gate, call: Notification) -> bool:
    """A namespace with one id refuses this call, even where it would change nothing, as in su."""
    code, size = errno.EPERM, 4 * min(call.arguments[0] & 0xFFFFFFFF, 1024)
    with contextlib.suppress(OSError, OverflowError):
        if not size or arguments.memory(call.pid, call.arguments[1], size) == bytes(size):
            code = 0
    seccomp.finish(gate.listener, call, code)
    return True


def _chmod(gate: Gate, launcher: Channel, is_root: bool, name: str, call: Notification) -> bool:
    position = _MODE_ARGUMENT[name]
    mode = stat.S_IMODE(call.arguments[position] & 0xFFFF)
    if mode & stat.S_ISUID and not is_root:
        return False
    with contextlib.suppress(OSError, OverflowError):
        start = AT_FDCWD if name == "chmod" else call.arguments[0] & 0xFFFFFFFF
        path = b"." if name == "fchmod" else arguments.text(call.pid, call.arguments[position - 1])
        if own := re.fullmatch(_OWN_DESCRIPTOR, path):  # As glibc's lchmod does.
            start, path = int(own[1]), b"."
        if not path:
            return False
        if is_root:
            caller = proc.pids(call.pid)[-1]
            request = SetMode(_through_proc(caller, start, path), mode, caller)
            return gate.refer(call, launcher, request, may_go_on=False)
        whole = arguments.absolute(call.pid, start, path)
        if arguments.error_as_directory(call.pid, whole) != errno.ENOTDIR:
            link = "root" if path.startswith(b"/") else arguments.link_to(start)
            request = SetMode(path, mode, None)
            return gate.refer(call, launcher, request, may_go_on=False, link=link)
    return False


def _through_proc(pid: int, directory: int, path: bytes) -> bytes:
    """The path by which the launcher gets there, even to an open file that has no name."""
    if path.startswith(b"/"):
        return b"/proc/%d/root%s" % (pid, path)
    start = os.fsencode(f"/proc/{pid}/{arguments.link_to(directory)}")
    return start if path == b"." else start + b"/" + path
