"""Taking a detached mount of a lasting home or a scratch workspace.

Each lies in the state directory, where the identity of --user cannot go by path. And a mount
can be copied only from the caller's own namespace, into which no descriptor follows but the working
directory. A stage needs the launcher's, so a short-lived child enters with this one as its own.
"""

import contextlib
import os
import socket
from typing import NoReturn

from jail.errors import SetupError
from jail.launcher.setup import tree
from jail.linux import mounts
from jail.protocol.spec import Spec, Step, StepKind, Supplied


def open_directories(spec: Spec, supplied: Supplied) -> dict[StepKind, int]:
    """Call before taking the identity of --user."""
    paths = {StepKind.HOME: supplied.home_directory}
    if supplied.layer_directory and spec.image is None:
        paths[StepKind.SCRATCH] = f"{supplied.layer_directory}/upper"
    return {kind: mounts.open_path(path) for kind, path in paths.items() if path}


def gather(spec: Spec, directories: dict[StepKind, int], init: int) -> dict[int, int]:
    """As `tree.gather`, but call it before `tree.enter_owner`. It closes `directories`."""
    trees = {}
    for number, step in enumerate(spec.steps):
        if step.kind in (StepKind.HOME, StepKind.SCRATCH):
            if step.kind not in directories:
                raise SetupError(f"no directory was supplied for {step.target}")
            trees[number] = _mount_of(directories[step.kind], init, step)
    return trees


def _mount_of(directory: int, init: int, step: Step) -> int:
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
        raise SetupError(f"cannot mount {step.target}: {problem.decode(errors='replace')}")
    return fds[0]


def _send_mount(parent: socket.socket, directory: int, init: int, step: Step) -> NoReturn:
    try:
        os.fchdir(directory)
        tree.enter_owner(init)
        if step.layers:
            os.chdir("..")
            mount = tree.merged_copy(step)
        else:
            mount = tree.detached_copy(mounts.open_path("."), step.flags, step.target)
        socket.send_fds(parent, [b"home"], [mount])
    except (OSError, SetupError) as error:
        parent.send(str(error).encode(errors="replace"))
    finally:
        os._exit(0)
