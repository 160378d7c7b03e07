"""Choosing whom to ask for help with a rename.

What is read from a command's memory only makes that choice. The filter allows the call anyway, so
letting it go on risks nothing, and the owner judges its own copy of a git config.
"""

import contextlib
import errno
import functools
import os

from jail.features.covers.messages import SaveGitConfig
from jail.features.renames.messages import OWN_RENAME, CopyUp
from jail.linux import arguments
from jail.linux.arguments import AT_FDCWD
from jail.linux.seccomp import Notification
from jail.protocol.spec import Renames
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
    has_overlay = jail.spec.syscalls.renames == Renames.OVERLAY
    old = arguments.text(call.pid, second)
    is_config = os.path.basename(old) in (b"config.lock", b"config.worktree.lock")
    if not is_config and not has_overlay:
        return False
    old = arguments.absolute(call.pid, first & 0xFFFFFFFF, old)
    swaps = name == "renameat2" and bool(flags & _RENAME_EXCHANGE)
    no_directory = (errno.ENOTDIR, errno.ENOENT)
    if not is_config and not swaps and arguments.error_as_directory(call.pid, old) in no_directory:
        return False
    new = arguments.absolute(call.pid, third & 0xFFFFFFFF, arguments.text(call.pid, fourth))
    if is_config and jail.to_owner and old == new + b".lock" and not swaps:
        return gate.refer(call, jail.to_owner, SaveGitConfig(os.fsdecode(new)), may_go_on=True)
    return has_overlay and gate.refer(call, jail.link, CopyUp(old, new, swaps), may_go_on=True)
