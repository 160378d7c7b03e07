"""The least that a jail of this design could cost: its parts, with the rest of jail left out."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

from timing import Work, plain

from jail import places
from jail.features.audit import owner as audit
from jail.owner import plans
from jail.policy import options
from jail.protocol.spec import Allow, StepKind
from jail.server.bwrap import optional_flags

# An unconfined launcher: it starts `true` on the descriptors that it is sent, and reports its end.
RELAY = """
import os, socket
requests = socket.socket(fileno=0)
while fds := socket.recv_fds(requests, 1, 2)[1]:
    moves = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(fds, 1)]
    pid = os.posix_spawn("/usr/bin/true", ["true"], {}, file_actions=moves)
    for fd in fds:
        os.close(fd)
    requests.send(b"%d" % os.waitpid(pid, 0)[1])
"""


@contextlib.contextmanager
def relayed() -> Iterator[dict[str, Work]]:
    """`true` by way of another process, without and with the two records that a command gets."""
    recorder = audit.recorder(options.request("reader", None, {}), places.state_dir(), "floor")
    ours, theirs = socket.socketpair()

    def hop() -> None:
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(ours, [b"."], writers)
        for writer in writers:
            os.close(writer)
        for reader in readers:
            os.read(reader, 1)
            os.close(reader)
        assert ours.recv(16) == b"0"

    def audited_hop() -> None:
        recorder.write("command", "low", "started", "true", id="floor", cwd="/")
        hop()
        recorder.write("result", "low", "exited", "true", id="floor", exit_code=0, duration=0.001)

    with subprocess.Popen([sys.executable, "-c", RELAY], stdin=theirs), ours:
        theirs.close()
        yield {"floor: a hop": hop, "floor: a hop, audited": audited_hop}


def plan_check() -> dict[str, Work]:
    """What a pool does before it lends a jail."""
    host = plans.current(options.request("reader", None, {})).host
    return {"part: the plan's check": host.unchanged}


def bubblewrap() -> dict[str, Work]:
    """Bubblewrap with the flags that jail gives it, and also making the mounts of `reader`.

    Neither has Landlock, seccomp or limits.
    """
    spec = plans.current(options.request("reader", None, {})).spec
    start, mounts = [*spec.bwrap, *optional_flags(spec.bwrap[0])], []
    for step in spec.steps:
        if step.kind == StepKind.BIND:
            how = "--bind" if Allow.WRITE in step.flags else "--ro-bind"
            mounts += [how, step.source, step.target]
        elif step.kind == StepKind.PRIVATE:
            mounts += ["--tmpfs", step.target]
    return {
        "floor: the namespaces": lambda: plain([*start, "/usr/bin/true"]),
        "bwrap, the same mounts": lambda: plain([*start, *mounts, "/usr/bin/true"]),
    }
