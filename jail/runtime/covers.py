"""Noticing that the host has replaced a hidden or protected path of an open jail.

Editors and git save by renaming a new file over the old one. The kernel then drops the mounts on
that name in every other namespace, which would leave `.env` readable or `.git/config` writable.
"""

import contextlib
import os
import stat
import weakref
from collections.abc import Callable

from jail.errors import SetupError
from jail.launcher import wire
from jail.plan.plan import Plan
from jail.plan.rules import enclosing, within
from jail.plan.snapshot import Snapshot
from jail.plan.spec import Step
from jail.text import printable

_ATTEMPTS = 8


class _Look:
    """Each file is held open, or a second replacement could reuse its inode and pass for it."""

    def __init__(self, paths: list[str]) -> None:
        self.snapshot, held = Snapshot(), list[int]()
        self.release = weakref.finalize(self, wire.close_all, held)
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                held.append(os.open(path, os.O_PATH | os.O_NOFOLLOW))
            self.snapshot.mode(path)


class Covers:
    """Make one before the jail is built, so that no replacement falls in between."""

    def __init__(self, plan: Plan) -> None:
        self._steps: dict[str, list[Step]] = {}
        for step in plan.spec.steps:
            rule, outer = plan.rules.get(step.target), enclosing(plan.rules, step.target)
            if plan.spec.overlay and within(step.target, plan.spec.cwd):
                continue  # Its mounts are on the overlay, which the host cannot rename in.
            if rule and outer and outer.from_host and (not rule.visible or outer.access == "write"):
                self._steps.setdefault(outer.host_path(step.target), []).append(step)
        self._seen = _Look(list(self._steps))
        self._kinds = {path: stat.S_IFMT(self._seen.snapshot.mode(path)) for path in self._steps}

    def restore(self, repeat: Callable[[tuple[Step, ...]], bool]) -> None:
        """Have `repeat` make the lost steps again. It returns False if a path moved meanwhile."""
        for _ in range(_ATTEMPTS):
            if not (changed := self._seen.snapshot.changed()):
                return
            now, steps = _Look(list(self._steps)), list[Step]()
            changed += self._seen.snapshot.changed()
            for path, lost in self._steps.items():
                mode = now.snapshot.mode(path)
                if mode and any(within(path, other) for other in changed):
                    if stat.S_ISLNK(mode) or self._kinds[path] not in (0, stat.S_IFMT(mode)):
                        raise SetupError(f"{printable(path)} was replaced; open a new jail")
                    steps += lost
            if not steps or repeat(tuple(steps)):
                self._seen = now
                return
        raise SetupError(f"{printable(changed[0])} keeps changing, so it cannot be kept covered")

    def close(self) -> None:
        self._seen.release()
