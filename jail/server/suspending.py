"""Noticing that a command suspends itself, as an editor or an agent does after Ctrl-Z.

A command leads its session, so its process group is orphaned, and the kernel discards a SIGTSTP
that would stop it. The filter therefore stops each call that sends SIGTSTP, and the launcher stops
the group first. The call always goes on.

A separate session leader would avoid all this, but would count against the jail's limits and show
the host's command line.
"""

import contextlib
import functools
import os
import signal

from jail.linux import proc, seccomp
from jail.linux.seccomp import Notification
from jail.protocol.channel import Channel
from jail.protocol.launcher import Suspend
from jail.protocol.spec import Syscalls
from jail.server.gate import Gate

_SIGNAL_ARGUMENT = {"kill": 1, "tkill": 1, "tgkill": 2}


def trapped_calls(policy: Syscalls) -> dict[str, int]:
    return {name: index for name, index in _SIGNAL_ARGUMENT.items() if name not in policy.deny}


def add_traps(gate: Gate, launcher: Channel, policy: Syscalls) -> None:
    for name in trapped_calls(policy):
        gate.traps[name] = functools.partial(_trap, gate, launcher)


def _trap(gate: Gate, launcher: Channel, call: Notification) -> bool:
    with contextlib.suppress(OSError):
        if _would_stop_caller(call):
            request = Suspend(os.getpgid(call.pid))
            if not seccomp.outlasts_a_stop():  # It would be made again at each SIGCONT.
                gate.let_through(call)
                launcher.offer(request)
                return True
            if gate.refer(call, launcher, request, may_go_on=True):
                return True
    return gate.let_through(call)


def _would_stop_caller(call: Notification) -> bool:
    thread, process, group = (proc.pids(call.pid, f)[-1] for f in (b"NSpid", b"NStgid", b"NSpgid"))
    is_own = call.arguments[0] & 0xFFFFFFFF in (0, thread, process, -group & 0xFFFFFFFF)
    return is_own and signal.SIGTSTP not in proc.signals(call.pid, b"SigIgn", b"SigCgt")
