"""Having the confined launcher answer `CopyUp`."""

import functools

from jail.features.renames.launcher_confined import copy_up
from jail.features.renames.messages import CopyUp
from jail.launcher.confined.supervisor import Supervisor
from jail.launcher.job import LaunchStep


class RenameStep(LaunchStep):
    def before_confining(self, init: int, enforced: dict[str, str]) -> None:
        if not self.job.filters.listens:
            self.job.warnings.append(
                "a container manager holds the one seccomp listener, so a directory that was there "
                "before cannot be renamed, and chmod cannot set a directory's set-gid bit"
            )

    def join_supervisor(self, supervisor: Supervisor) -> None:
        supervisor.handlers[CopyUp] = functools.partial(copy_up, supervisor.loop)
