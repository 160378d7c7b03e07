"""Naming the files that a command changed, that stay live, and that the host may run."""

import os

from jail.features.git.plan.protection import WHY_START
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import name_for
from jail.plan.file_marks import FileMarks
from jail.plan.plan import Plan
from jail.plan.rules import within
from jail.policy import executed

_LONGEST_SCRIPT = 1 << 16


class Noticed:
    def __init__(self, plan: Plan) -> None:
        is_live = plan.profile.workspace_mode == "write"
        self._live = [f"{plan.workspace}/{name}" for name in executed.LIVE] if is_live else []
        staged = plan.workspace if plan.is_staged else None
        self._missing = [p for p in plan.unprotected if not (staged and within(p, staged))]
        self._scripts: dict[str, str] = {}  # Those that git runs, with a digest of each.
        self.add_scripts(plan)
        self._marks = [self._mark(self._live), self._mark(self._missing)]

    @staticmethod
    def _mark(paths: list[str]) -> FileMarks:
        marks = FileMarks()
        for path in paths:
            marks.note_content(path)
        return marks

    def _changed(self, number: int, paths: list[str]) -> list[str]:
        """Each is named once."""
        changed = [path for path in self._marks[number].changed() if os.path.lexists(path)]
        if changed:
            paths[:] = (path for path in paths if path not in changed)
            self._marks[number] = self._mark(paths)
        return changed

    def add_scripts(self, plan: Plan) -> None:
        for rule in plan.rules.values():
            if rule.why.startswith(WHY_START) and rule.origin and not rule.is_dir:
                self._scripts.setdefault(rule.origin, _digest(rule.origin))

    @property
    def directories(self) -> set[str]:
        """Where a change calls for `follow_removals`."""
        return {*map(os.path.dirname, self._scripts)}

    def follow_removals(self) -> None:
        """When the host removes a protected script, its mount goes too."""
        for path in self._scripts.keys() - self._missing:
            if not os.path.lexists(path):
                self._missing.append(path)
                self._marks[1].note_content(path)

    def live_files(self) -> list[str]:
        """The tools that read these ask before they obey a changed one."""
        return self._changed(0, self._live)

    def missing_scripts(self) -> list[str]:
        """Git's settings or the profile name these, but there was no file to mount on."""
        changed = self._changed(1, self._missing)
        return [path for path in changed if self._scripts.get(path) != _digest(path)]


def _digest(path: str) -> str:
    """By content, so that a script which `git switch` brings back raises no alert."""
    return name_for(HOST.read(path, _LONGEST_SCRIPT) or HOST.version(path))
