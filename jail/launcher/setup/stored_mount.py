"""Taking a detached mount of a directory that lies in the state directory.

The identity of --user cannot go there by path. And a mount can be copied only from the caller's
own namespace, into which no descriptor follows but the working directory. A stage needs the
launcher's, so a short-lived child enters with this one as its own.
"""

import os
import socket

from jail.errors import SetupError
from jail.launcher.setup import tree
from jail.linux import forks, mounts
from jail.protocol.spec import Spec, Step, StepKind


class StoredMount:
    def __init__(self, spec: Spec, kind: StepKind, path: str | None) -> None:
        """Call before taking the identity of --user. The spec has one step of this kind."""
        self._number, self._step = next((n, s) for n, s in enumerate(spec.steps) if s.kind == kind)
        if path is None:
            raise SetupError(f"no directory was supplied for {self._step.target}")
        self._directory = mounts.open_path(path)

    def take(self, init: int) -> dict[int, int]:
        """As `tree.gather`, but call it before `tree.enter_copy_of_host`."""
        near, far = socket.socketpair()
        with near:
            with far:
                keep = [far.fileno(), self._directory]
                child = forks.start("jail-mount", lambda: self._send(far, init), keep)
            os.close(self._directory)
            problem, fds, _, _ = socket.recv_fds(near, 4096, 1)
        os.waitpid(child, 0)
        if not fds:
            reason = problem.decode(errors="replace")
            raise SetupError(f"cannot mount {self._step.target}: {reason}")
        return {self._number: fds[0]}

    def _send(self, parent: socket.socket, init: int) -> None:
        try:
            os.fchdir(self._directory)
            tree.enter_copy_of_host(init)
            socket.send_fds(parent, [b"mounted"], [_mount_here(self._step)])
        except (OSError, SetupError) as error:
            parent.send(str(error).encode(errors="replace"))


def _mount_here(step: Step) -> int:
    if not step.layers:
        return tree.detached_copy(mounts.open_path("."), step.flags, step.target)
    os.chdir("..")
    merged = tree.overlay_here("fork", step)
    mounts.mount_setattr(merged, tree.attributes_of(step.flags))
    return merged
