"""Laying a stage's overlay on the workspace, in the launcher's own view of the host."""

import os

from jail.errors import SetupError
from jail.launcher.job import Job, LaunchStep, send_overlay
from jail.launcher.setup import tree
from jail.linux import mounts
from jail.linux.descriptors import close_all
from jail.protocol.spec import MASK_AT


class StageStep(LaunchStep):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.supplied.upper_directory is None:
            raise SetupError("cannot stage: no directory was supplied to take the changes")
        os.chdir(job.supplied.upper_directory)  # The identity of --user cannot reach it by path.

    def before_gathering(self) -> None:
        step = self.job.spec.overlay
        assert step is not None
        if self.job.spec.mask:
            step = step._replace(layers=(MASK_AT, *step.layers))
        merged, target = tree.overlay_here("stage", step), tree.open_planned(step.target)
        mounts.move_mount(merged, target)
        send_overlay(self.job, merged)
        close_all([merged, target])

    def before_confining(self, init: int, enforced: dict[str, str]) -> None:
        enforced["stage"] = "overlayfs"
