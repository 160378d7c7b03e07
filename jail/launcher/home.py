"""Taking a detached mount of a lasting home.

The home lies in the state directory, where the identity of --user cannot go by path. And a mount
can be copied only from the caller's own namespace, into which no descriptor follows but the working
directory. A stage needs the launcher's, so a short-lived child enters with the home as its own.
"""

import contextlib
import os
import socket
from typing import NoReturn

from jail.errors import SetupError
from jail.launcher import tree
from jail.linux import mounts
from jail.protocol.spec import Spec, Step, StepKind, Supplied


def open_directory(supplied: Supplied) -> int | None:
    """Call before taking the identity of --user."""
    return mounts.open_path(supplied.home_directory) if supplied.home_directory else None


def gather(spec: Spec, directory: int | None, init: int) -> dict[int, int]:
    """As `tree.gather`, but call it before `tree.enter_owner`. It closes `directory`."""
    for number, step in enumerate(spec.steps):
        if step.kind == StepKind.HOME:
            if directory is None:
                raise SetupError("no directory was supplied as the home")
            near, far = socket.socketpair()
            with near:
                with far:
                    if not (child := os.fork()):
                        _send_mount(far, directory, init, step)
                os.close(directory)
                problem, fds, _, _ = socket.recv_fds(near, 4096, 1)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
            if not fds:
                raise SetupError(f"cannot mount the home: {problem.decode(errors='replace')}")
            return {number: fds[0]}
    return {}


def _send_mount(parent: socket.socket, directory: int, init: int, step: Step) -> NoReturn:
    try:
        os.fchdir(directory)
        tree.enter_owner(init)
        mount = tree.detached_copy(mounts.open_path("."), step.flags, step.target)
        socket.send_fds(parent, [b"home"], [mount])
    except OSError as error:
        parent.send(str(error).encode(errors="replace"))
    finally:
        os._exit(0)
