"""Laying a stage's overlay on the workspace, in the launcher's own view of the host."""

import os
import socket

from jail.errors import SetupError
from jail.launcher.job import Job, LaunchStep
from jail.launcher.setup import tree
from jail.linux import mounts
from jail.linux.descriptors import close_all


class StageStep(LaunchStep):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.supplied.upper_directory is None:
            raise SetupError("cannot stage: no directory was supplied to take the changes")
        os.chdir(job.supplied.upper_directory)  # The identity of --user cannot reach it by path.

    def before_gathering(self) -> None:
        step = self.job.spec.overlay
        assert step is not None
        merged, target = tree.overlay_here("stage", step), tree.open_planned(step.target)
        mounts.move_mount(merged, target)
        # With this the owner refreshes the jail's view. Only a mounter can make it.
        with socket.socket(fileno=self.job.descriptors[-1]) as owner:
            socket.send_fds(owner, [b"1"], [picked := mounts.pick(merged)])
        close_all([merged, target, picked])

    def before_confining(self, init: int, enforced: dict[str, str]) -> None:
        enforced["stage"] = "overlayfs"
