"""A process beside a jail that notes each file call that fails. The calls go ahead unchanged.

It uses ptrace, since a signal makes a call that waits for a seccomp listener fail with EINTR, and
a listener never learns the result. What is read from a command's memory is hostile and can be
stale. It decides nothing here.
"""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator

from jail.errors import SetupError
from jail.launcher.confined.processes import TAG_LIMIT
from jail.linux import privileges, ptrace
from jail.linux.descriptors import close_others
from jail.protocol import trace
from jail.protocol.spec import Spec, StepKind
from jail.protocol.trace import FileCall

# What each call does, and which arguments are paths. In an `at` call a directory precedes each.
Calls = dict[str, tuple[str, *tuple[int, ...]]]
_PLAIN: Calls = {
    "open": ("open", 0),
    "stat": ("read", 0),
    "lstat": ("read", 0),
    "chdir": ("read", 0),
    "access": ("access", 0),
    "execve": ("exec", 0),
    "creat": ("write", 0),
    "truncate": ("write", 0),
    "chmod": ("write", 0),
    "mkdir": ("make", 0),
    "mknod": ("make", 0),
    "link": ("make", 1),
    "symlink": ("make", 1),
    "unlink": ("remove", 0),
    "rmdir": ("remove", 0),
    "rename": ("remove", 0, 1),
}
_AT: Calls = {
    "openat": ("open", 1),
    "newfstatat": ("read", 1),
    "statx": ("read", 1),
    "faccessat": ("access", 1),
    "faccessat2": ("access", 1),
    "execveat": ("exec", 1),
    "fchmodat": ("write", 1),
    "utimensat": ("write", 1),
    "mkdirat": ("make", 1),
    "mknodat": ("make", 1),
    "linkat": ("make", 3),
    "symlinkat": ("make", 2),
    "unlinkat": ("remove", 1),
    "renameat": ("remove", 1, 3),
    "renameat2": ("remove", 1, 3),
}
CALLS = _PLAIN | _AT
_AT_FDCWD = 0xFFFFFF9C
_REFUSALS = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
_STAND_INS = (StepKind.BLANK, StepKind.EMPTY_DIRECTORY)


def attach(spec: Spec, names: dict[int, str], sink: int) -> None:
    """Have a new process trace this one and its descendants. It ends with the last of them."""
    launcher = os.getpid()
    ptrace.accept_tracers_below(os.getppid())
    reader, writer = os.pipe()
    if (parent := os.fork()) == 0:
        try:
            if os.fork() == 0:  # The fork server adopts it: a launcher's children are commands.
                close_others([writer, sink])
                privileges.set_name("jail-tracer")
                ptrace.seize(launcher)
                os.write(writer, b"1")
                _Tracer(spec, names, sink).follow(launcher)
        finally:
            os._exit(0)
    os.close(writer)
    os.close(sink)
    os.waitpid(parent, 0)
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
                        self._note(event.pid, FileCall(action, max(-event.value, 0), path))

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
            directory = call.arguments[position - 1] & 0xFFFFFFFF if name in _AT else _AT_FDCWD
            if (path := _path(call.pid, call.arguments[position], directory)).startswith(b"/"):
                yield action, os.fsdecode(path)

    def _note(self, pid: int, call: FileCall) -> None:
        is_stand_in = not call.errno and os.path.basename(call.path) in self._stand_ins
        if (call.errno in _REFUSALS or is_stand_in) and not trace.is_full(self._sink):
            key = hash((resource.prlimit(pid, TAG_LIMIT)[1], call))  # Once for each command.
            if key not in self._seen:
                self._seen.add(key)
                os.write(self._sink, call.encoded())


def _path(pid: int, address: int, directory: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        path = os.pread(memory.fileno(), 4096, address).partition(b"\0")[0]
    if not path or path.startswith(b"/"):
        return path
    start = b"cwd" if directory == _AT_FDCWD else b"fd/%d" % directory
    return os.path.join(os.readlink(b"/proc/%d/%s" % (pid, start)), path)
