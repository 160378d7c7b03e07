"""The calls that stop in a jail with root, so that the host's directories stay the user's own.

There nothing may get a set-id bit or another owner, and only root may make a directory. A path in a
command's memory can change, so the gate lets a call go on only for its registers or its caller.
The launcher makes any other call itself, and looks at the mount: see confined/root_calls.py.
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
from jail.protocol.launcher import ChangeFile
from jail.protocol.spec import Syscalls
from jail.server.gate import Gate

# What each call does, and how it names its file: by a path, a descriptor, or both.
_CALLS = {
    "chmod": ("chmod", "p"),
    "fchmod": ("chmod", "d"),
    "fchmodat": ("chmod", "dp"),
    "chown": ("chown", "p"),
    "lchown": ("chown", "p"),
    "fchown": ("chown", "d"),
    "fchownat": ("chown", "dp"),
    "mkdir": ("mkdir", "p"),
    "mkdirat": ("mkdir", "dp"),
}
OWNER_CALLS = frozenset(name for name, (change, _) in _CALLS.items() if change != "chmod")
_INT = 0xFFFFFFFF
_AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = 0x100, 0x1000
_OWN_DESCRIPTOR = rb"/(?:proc/self|proc/thread-self|dev)/fd/(\d{1,9})(?:/+(.*))?"


def add_traps(gate: Gate, launcher: Channel, policy: Syscalls) -> None:
    for name in _CALLS.keys() - set(policy.deny):
        gate.traps[name] = functools.partial(_change, gate, launcher, name)
    if policy.ids and "setgroups" not in policy.deny:
        gate.traps["setgroups"] = functools.partial(_set_groups, gate)


def _change(gate: Gate, launcher: Channel, name: str, call: Notification) -> bool:
    change, naming = _CALLS[name]
    numbers = [each & _INT for each in call.arguments[len(naming) :]]
    code = errno.EFAULT
    with contextlib.suppress(OSError, OverflowError):
        if change == "chown" and {*numbers[:2]} <= {0, _INT}:
            return gate.let_through(call)
        if change == "mkdir" and proc.file_ids(call.pid)[0] == os.getuid():
            return gate.let_through(call)
        flags = numbers[2] if name == "fchownat" else _AT_SYMLINK_NOFOLLOW * (name == "lchown")
        path = arguments.text(call.pid, call.arguments[len(naming) - 1]) if "p" in naming else b""
        if not path and "p" in naming and not flags & _AT_EMPTY_PATH:
            code = errno.ENOENT
        else:
            start, path = _start(call.arguments[0] & _INT if "d" in naming else AT_FDCWD, path)
            values = numbers[:2] if change == "chown" else [stat.S_IMODE(numbers[0] & 0xFFFF)]
            follows = not flags & _AT_SYMLINK_NOFOLLOW
            request = ChangeFile(change, proc.pids(call.pid)[-1], start, path, follows, values)
            return gate.refer(call, launcher, request, may_go_on=False)
    seccomp.finish(gate.listener, call, code)
    return True


def _start(directory: int, path: bytes) -> tuple[str, bytes]:
    """A link in the caller's /proc directory, and the way on from there."""
    if own := re.fullmatch(_OWN_DESCRIPTOR, path, re.S):  # As glibc's lchmod does.
        return f"fd/{int(own[1])}", own[2] or b""
    if path.startswith(b"/"):
        return "root", path.lstrip(b"/") or b"."
    return arguments.link_to(directory), path


def _set_groups(gate: Gate, call: Notification) -> bool:
    """A namespace with one id refuses this call, even where it would change nothing, as in su."""
    code, size = errno.EPERM, 4 * min(call.arguments[0] & 0xFFFFFFFF, 1024)
    with contextlib.suppress(OSError, OverflowError):
        if not size or arguments.memory(call.pid, call.arguments[1], size) == bytes(size):
            code = 0
    seccomp.finish(gate.listener, call, code)
    return True
