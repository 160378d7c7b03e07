"""Mounting a scratch workspace."""

from jail.launcher.job import Job, LaunchStep
from jail.launcher.setup.stored_mount import StoredMount
from jail.protocol.spec import StepKind


class ScratchStep(LaunchStep):
    def __init__(self, job: Job) -> None:
        layer = job.supplied.layer_directory
        self._workspace = StoredMount(job.spec, StepKind.SCRATCH, layer and f"{layer}/upper")

    def stored_mounts(self, init: int) -> dict[int, int]:
        return self._workspace.take(init)
