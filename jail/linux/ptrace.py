"""Following a process tree from one traced system call to the next: see ptrace(2)."""

import contextlib
import os
import signal
import struct
from collections.abc import Iterator
from typing import NamedTuple

from jail.linux.libc import address_of, syscall

_CONT, _SYSCALL, _SEIZE, _LISTEN, _GET_SYSCALL_INFO = 7, 24, 0x4206, 0x4208, 0x420E
_INTERRUPT = 0x4207
_TRACESYSGOOD, _TRACE_CHILDREN, _TRACESECCOMP, _EXITKILL = 0x1, 0x2 | 0x4 | 0x8, 0x80, 1 << 20
_EVENT_SECCOMP, _EVENT_STOP = 7, 128
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_WALL = 0x40000000
_INFO_SIZE = 88
_INFO_OF_ENTRY, _INFO_OF_EXIT = struct.Struct("24xQ6Q"), struct.Struct("24xq")


class Entered(NamedTuple):
    pid: int
    number: int
    arguments: tuple[int, ...]


class Returned(NamedTuple):
    pid: int
    value: int  # A negative errno if the call failed.


def seize(pid: int) -> None:
    """Trace `pid` and all that it starts. If this process dies, the kernel kills them."""
    syscall("ptrace", _SEIZE, pid, 0, _TRACESYSGOOD | _TRACE_CHILDREN | _TRACESECCOMP | _EXITKILL)


def interrupt(tid: int) -> None:
    """Stop a thread until this process exits. No signal but SIGKILL ends that stop."""
    syscall("ptrace", _SEIZE, tid, 0, 0)
    syscall("ptrace", _INTERRUPT, tid, 0, 0)


def calls() -> Iterator[Entered | Returned]:
    """Each call that a filter marks for tracing, until no tracee is left.

    The caller of the system call stays stopped until the next item is asked for.
    """
    while True:
        try:
            pid, status = os.waitpid(-1, _WALL)
        except ChildProcessError:
            return
        if os.WIFSTOPPED(status):
            with contextlib.suppress(ProcessLookupError):  # It was killed while it was stopped.
                yield from _handle_stop(pid, status >> 16, os.WSTOPSIG(status))


def _handle_stop(pid: int, event: int, number: int) -> Iterator[Entered | Returned]:
    if event == _EVENT_SECCOMP:
        call, *arguments = _INFO_OF_ENTRY.unpack_from(_info(pid))
        yield Entered(pid, call, tuple(arguments))
        syscall("ptrace", _SYSCALL, pid, 0, 0)  # It stops again when the call returns.
    elif number == _SYSCALL_STOP:
        yield Returned(pid, *_INFO_OF_EXIT.unpack_from(_info(pid)))
        syscall("ptrace", _CONT, pid, 0, 0)
    elif event == _EVENT_STOP and number != signal.SIGTRAP:  # Job control: it stays stopped.
        syscall("ptrace", _LISTEN, pid, 0, 0)
    else:  # With no event, a signal is on its way to the tracee, and we pass it on.
        syscall("ptrace", _CONT, pid, 0, 0 if event else number)


def _info(pid: int) -> bytes:
    buffer = bytes(_INFO_SIZE)
    syscall("ptrace", _GET_SYSCALL_INFO, pid, _INFO_SIZE, address_of(buffer))
    return buffer
