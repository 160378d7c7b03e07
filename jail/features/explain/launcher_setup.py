"""A process beside a jail that notes each file call that fails. The calls go ahead unchanged.

It uses ptrace, since a signal makes a call that waits for a seccomp listener fail with EINTR, and
a listener never learns the result. What is read from a command's memory is hostile and can be
stale. It decides nothing here.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

from jail.errors import SetupError
from jail.launcher.job import Job, LaunchStep
from jail.linux import arguments, forks, privileges, ptrace, rlimits
from jail.linux.descriptors import close_all
from jail.protocol import trace
from jail.protocol.spec import Spec, StepKind
from jail.protocol.trace import AT_CALLS, CALLS, TracedCall

_REFUSALS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
_STAND_INS = (StepKind.BLANK, StepKind.EMPTY_DIRECTORY)


class TraceStep(LaunchStep):
    def __init__(self, job: Job) -> None:
        """Have a new process trace this one and its descendants. It ends with the last of them."""
        launcher, sink = os.getpid(), job.descriptors[0]
        privileges.accept_tracers_below(os.getppid())
        reader, writer = os.pipe()

        def follow() -> None:
            if os.fork() == 0:  # The fork server adopts it: a launcher's children are commands.
                ptrace.seize(launcher)
                os.write(writer, b"1")
                _Tracer(job.spec, job.filters.launcher.names, sink).follow(launcher)

        os.waitpid(forks.start("jail-tracer", follow, [writer, sink]), 0)
        close_all([writer, sink])
        with open(reader, "rb", buffering=0) as answer:
            if not answer.read(1):
                raise SetupError("cannot trace file calls: this host does not allow ptrace")


class _Tracer:
    def __init__(self, spec: Spec, names: dict[int, str], sink: int) -> None:
        self._names, self._sink = names, sink
        self._seen: set[int] = set()
        # Reading one of these succeeds, and yet the command does not get the host's file.
        self._stand_ins = {os.path.basename(s.target) for s in spec.steps if s.kind in _STAND_INS}

    def follow(self, launcher: int) -> None:
        pending: dict[int, list[tuple[str, str]]] = {}
        for event in ptrace.calls():
            if event.pid == launcher:
                continue
            with contextlib.suppress(OSError, OverflowError):
                if isinstance(event, ptrace.Entered):
                    pending.pop(event.pid, None)
                    pending[event.pid] = list(self._paths(event))
                else:
                    for action, path in pending.pop(event.pid, ()):
                        self._note(event.pid, TracedCall(action, max(-event.value, 0), path))

    def _paths(self, call: ptrace.Entered) -> Iterator[tuple[str, str]]:
        name = self._names.get(call.number, "")
        if name not in CALLS:  # A filter of the command's own can ask for a tracer too.
            return
        action, *positions = CALLS[name]
        following = call.arguments[positions[0] + 1]
        if action == "open":
            action = "write" if following & (os.O_ACCMODE | os.O_TRUNC) else "read"
        elif action == "access":
            action = "exec" if following & os.X_OK else "read"
        for position in positions:
            directory = arguments.AT_FDCWD
            if name in AT_CALLS:
                directory = call.arguments[position - 1] & 0xFFFFFFFF
            path = arguments.text(call.pid, call.arguments[position])
            if path and (path := arguments.absolute(call.pid, directory, path)).startswith(b"/"):
                yield action, os.fsdecode(path)

    def _note(self, pid: int, call: TracedCall) -> None:
        is_stand_in = not call.errno and os.path.basename(call.path) in self._stand_ins
        if (call.errno in _REFUSALS or is_stand_in) and not trace.is_full(self._sink):
            key = hash((rlimits.tag_of(pid), call))  # Once for each command.
            if key not in self._seen:
                self._seen.add(key)
                os.write(self._sink, call.encoded())
