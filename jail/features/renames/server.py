"""Choosing whether a rename needs the launcher's help.

What is read from a command's memory only makes that choice. The filter allows the call anyway, so
letting it through risks nothing.
"""

import contextlib
import errno
import functools

from jail.features.renames.messages import OWN_RENAME, CopyUp
from jail.linux import arguments
from jail.linux.arguments import AT_FDCWD
from jail.linux.seccomp import Notification
from jail.server.gate import Gate
from jail.server.helper import Helper, ServedJail

_RENAME_EXCHANGE = 2


class RenameHelper(Helper):
    def add_traps(self, jail: ServedJail, gate: Gate) -> None:
        for name in jail.spec.syscalls.trapped_renames:
            gate.traps[name] = functools.partial(_rename, jail, gate, name)


def _rename(jail: ServedJail, gate: Gate, name: str, call: Notification) -> bool:
    with contextlib.suppress(OSError, OverflowError):
        if _refer(jail, gate, name, call):
            return True
    return gate.let_through(call)


def _refer(jail: ServedJail, gate: Gate, name: str, call: Notification) -> bool:
    first, second, third, fourth, flags, sixth = call.arguments
    if name == "renameat2" and sixth == OWN_RENAME:
        return False
    if name == "rename":
        first, second, third, fourth = AT_FDCWD, first, AT_FDCWD, second
    old = arguments.absolute(call.pid, first & 0xFFFFFFFF, arguments.text(call.pid, second))
    swaps = name == "renameat2" and bool(flags & _RENAME_EXCHANGE)
    if not swaps and arguments.error_as_directory(call.pid, old) in (errno.ENOTDIR, errno.ENOENT):
        return False
    new = arguments.absolute(call.pid, third & 0xFFFFFFFF, arguments.text(call.pid, fourth))
    return gate.refer(call, jail.link, CopyUp(old, new, swaps), may_go_on=True)
