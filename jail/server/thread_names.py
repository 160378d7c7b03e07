"""Letting a command name its own threads, though its /proc is read-only.

Naming another thread means writing to /proc/self/task/TID/comm, and neither a mount nor Landlock
can single that file out. So the filter stops the opens that have the flags which are used for
this, and the fork server answers with a descriptor for the same file in its own /proc.

The path that is read from the command's memory only chooses among the caller's own threads, and
the kernel takes a write to `comm` only from the thread's own process. Any other open goes on.
While it waits here, a signal whose handler lacks SA_RESTART makes it fail with EINTR.
"""

import contextlib
import os
import re

from jail.linux import arguments, proc, seccomp
from jail.linux.descriptors import closing
from jail.linux.seccomp import Notification
from jail.protocol.spec import Syscalls
from jail.server.gate import Gate

_LARGEFILE = 0o100000 if os.uname().machine == "x86_64" else 0o400000  # As the kernel has it.
_BY_LIBC = (os.O_RDWR, os.O_WRONLY | os.O_CLOEXEC, os.O_WRONLY | os.O_CLOEXEC | _LARGEFILE)
# CUDA's way. It is also how most files are made, so only a jail with a device pays for it.
_BY_FOPEN = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
FOPEN_MODE = 0o666
_COMM = rb"/proc/(?:self|(\d{1,9}))/task/(\d{1,9})/comm"
_MOST_THREADS = 256  # That are looked through, the newest first.


def trapped_opens(policy: Syscalls) -> dict[int, bool]:
    """The flags at which `openat` stops, and whether each can create a file."""
    if not policy.any_program or "openat" in policy.deny:
        return {}
    if policy.observe:  # A call has one action, and the tracer must see each open.
        return {}
    flags = dict.fromkeys(_BY_LIBC, False)
    if policy.has_devices:
        flags |= {_BY_FOPEN: True, _BY_FOPEN | os.O_CLOEXEC: True}
    return flags


def add_traps(gate: Gate, policy: Syscalls) -> None:
    opens = trapped_opens(policy)

    def trap(call: Notification) -> bool:
        flags, mode = (argument & 0xFFFFFFFF for argument in call.arguments[2:4])
        if flags not in opens or (opens[flags] and mode != FOPEN_MODE):
            return False  # The filter has stopped it for another reason.
        return _open_name(gate.listener, call) or gate.let_through(call)

    gate.traps["openat"] = trap


def _open_name(listener: int, call: Notification) -> bool:
    """Returns whether the call has been answered. If not, it should go on as it is."""
    with contextlib.suppress(OSError, OverflowError):
        match = re.fullmatch(_COMM, arguments.text(call.pid, call.arguments[1]))
        if not match:
            return False
        if not match[1] or match[1] == _id_in_jail(call.pid, call.pid, b"NStgid"):
            for thread in os.listdir(f"/proc/{call.pid}/task")[: -_MOST_THREADS - 1 : -1]:
                if _id_in_jail(call.pid, int(thread), b"NSpid") == match[2]:
                    _give(listener, call, f"/proc/{call.pid}/task/{thread}/comm")
                    return True
        seccomp.answer(listener, call, proceed=True)  # Here, so that the search is charged for.
        return True
    return False


def _id_in_jail(pid: int, thread: int, field: bytes) -> bytes | None:
    with contextlib.suppress(OSError):
        return b"%d" % proc.pids(f"{pid}/task/{thread}", field)[-1]
    return None


def _give(listener: int, call: Notification, path: str) -> None:
    """If the caller has ended, and its pid is another's by now, the kernel refuses the answer."""
    flags = call.arguments[2]
    with closing(os.open(path, flags & os.O_ACCMODE)) as fd:
        seccomp.finish_with_descriptor(listener, call, fd, flags & os.O_CLOEXEC)
