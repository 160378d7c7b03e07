"""Naming the files that a command changed, that stay live, and that the host may run."""

import os

from jail.features.git.plan.protection import WHY_START
from jail.plan.file_marks import FileMarks
from jail.plan.plan import Plan
from jail.plan.rules import within
from jail.policy import executed


class Noticed:
    def __init__(self, plan: Plan) -> None:
        is_live = plan.profile.workspace_mode == "write"
        self._live = [f"{plan.workspace}/{name}" for name in executed.LIVE] if is_live else []
        staged = plan.workspace if plan.is_staged else None
        self._missing = [p for p in plan.unprotected if not (staged and within(p, staged))]
        rules = plan.rules.values()
        self._scripts = {r.origin for r in rules if r.origin and r.why.startswith(WHY_START)}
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

    @property
    def directories(self) -> set[str]:
        """Where a change calls for `follow_removals`."""
        return {*map(os.path.dirname, self._scripts)}

    def follow_removals(self) -> None:
        """When the host removes a protected script, its mount goes too."""
        for path in self._scripts.difference(self._missing):
            if not os.path.lexists(path):
                self._missing.append(path)
                self._marks[1].note_content(path)

    def live_files(self) -> list[str]:
        """The tools that read these ask before they obey a changed one."""
        return self._changed(0, self._live)

    def missing_scripts(self) -> list[str]:
        """Git's settings or the profile name these, but there was no file to mount on."""
        return self._changed(1, self._missing)
