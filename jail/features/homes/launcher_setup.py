"""Mounting a lasting home."""

from jail.launcher.job import Job, LaunchStep
from jail.launcher.setup.stored_mount import StoredMount
from jail.protocol.spec import StepKind


class HomeStep(LaunchStep):
    def __init__(self, job: Job) -> None:
        self._home = StoredMount(job.spec, StepKind.HOME, job.supplied.home_directory)

    def stored_mounts(self, init: int) -> dict[int, int]:
        return self._home.take(init)
