"""Noticing that the host has replaced a hidden or protected path of an open jail.

Editors and git save by renaming a new file over the old one. The kernel then drops the mounts on
that name in every other namespace, which would leave `.env` readable or `.git/config` writable.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from jail.errors import SetupError
from jail.plan.plan import Plan
from jail.plan.rules import enclosing, within
from jail.plan.snapshot import Snapshot
from jail.plan.spec import Step


class Covers:
    def __init__(self, plan: Plan) -> None:
        self._steps: list[tuple[str, Step]] = []
        for step in plan.spec.steps:
            outer = enclosing(plan.rules, step.target)
            rule = plan.rules.get(step.target)
            if rule and outer and outer.from_host and (not rule.visible or outer.access == "write"):
                self._steps.append((outer.host_path(step.target), step))
        self._seen = self._look()
        self._kinds = {path: stat.S_IFMT(self._seen.mode(path)) for path, _ in self._steps}

    def _look(self) -> Snapshot:
        snapshot = Snapshot()
        for path, _ in self._steps:
            snapshot.mode(path)
        return snapshot

    @contextlib.contextmanager
    def lost(self) -> Iterator[tuple[Step, ...]]:
        """The steps to repeat. They stay lost unless the block ends without an error."""
        changed = self._seen.changed()
        if not changed:
            yield ()
            return
        now, steps = self._look(), []
        for path, step in self._steps:
            if now.mode(path) and any(within(path, other) for other in changed):
                relinked = os.path.islink(path)
                if relinked or stat.S_IFMT(now.mode(path)) != self._kinds[path]:
                    raise SetupError(f"{path} now leads somewhere else; open a new jail")
                steps.append(step)
        yield tuple(steps)
        self._seen = now
