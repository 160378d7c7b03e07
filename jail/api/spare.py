"""A jail that was built ahead of its use, and whether it is still what a new one would be."""

import contextlib
import os
import select
from collections.abc import Callable

from jail.errors import host_failures
from jail.linux.descriptors import poller
from jail.owner import forkserver, plans
from jail.owner.owner import Owner
from jail.plan.rules import within
from jail.protocol.spec import StepKind

_ESCAPED_BY_THE_KERNEL = {ord(each): f"\\{ord(each):03o}" for each in " \t\n\\"}


class Spare:
    def __init__(self, build: Callable[[], Owner]) -> None:
        self._identity = forkserver.identity()
        with host_failures("start the jail"):
            # The kernel marks this file once a mount has come or gone.
            self._mount_table = open("/proc/self/mountinfo", "rb", buffering=0)  # noqa: SIM115
        with contextlib.ExitStack() as unless_built:
            self._mounts = unless_built.enter_context(self._mount_table).readall()
            self.owner = unless_built.enter_context(build())
            self.owner.warm_up()
            unless_built.pop_all()

    def is_current(self) -> bool:
        """Whether the caller, the mounts and the facts behind its plan are as they were."""
        return (
            self.owner.alive
            and self._identity == forkserver.identity()
            and plans.still_holds(self.owner.prepared)
            and not self._has_other_mounts()
        )

    def _has_other_mounts(self) -> bool:
        """In what it is granted. A host that runs containers mounts elsewhere all the time."""
        if not poller(self._mount_table, events=select.POLLPRI).poll(0):
            return False
        self._mount_table.seek(0)
        changed = set(self._mounts.splitlines()) ^ set(self._mount_table.readall().splitlines())
        plan = self.owner.plan
        granted = [step.source for step in plan.spec.steps if step.kind == StepKind.BIND]
        trees = [path.translate(_ESCAPED_BY_THE_KERNEL) for path in (*granted, plan.workspace)]
        return any(within(os.fsdecode(line.split()[4]), tree) for line in changed for tree in trees)

    def release(self) -> Owner:
        """The jail is then the caller's, to use or to close."""
        self._mount_table.close()
        return self.owner
