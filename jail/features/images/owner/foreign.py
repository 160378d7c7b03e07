"""Making each unsafe directory in a writable grant read-only: see images/foreign.py."""

import contextlib

from jail.features.covers.owner.part import Covers
from jail.features.covers.plan import planning
from jail.features.images import foreign
from jail.owner.guard import Guard
from jail.owner.launcher import Launcher
from jail.owner.part import Opening
from jail.owner.watching import Watch
from jail.plan import walk
from jail.plan.draft import BARRED
from jail.plan.rules import Access, Rank, Rule, ancestors

_IS_FOREIGN = "you could not delete what the image's users write there"


class ForeignDirectories(Guard):
    what_failed = "another user's directory could not be protected"

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._plan = plan = opening.plan
        self._covers = next(part for part in opening.parts if isinstance(part, Covers))
        sources = {step.source for step in plan.spec.writable_on_host if step.source[:1] == "/"}
        trees = [tree for tree in sources if sources.isdisjoint(ancestors(tree))]
        state_dir = plan.host.resolve(plan.host.state_dir).path
        self._walks = [walk.shared(state_dir, [tree]) for tree in trees if plan.spec.id_maps]
        self._checked: dict[str, int] = {}  # The ctime that each directory had then.
        self._protected: set[str] = set()

    def start(self, launcher: Launcher) -> None:
        if self._walks:
            self.check(None)
            # Only now, since a command may take a directory's permissions away for a moment.
            barred = [path for each in self._walks for path in each.barred]
            self._protect(barred, BARRED)
            too_deep = [path for each in self._walks for path in each.too_deep]
            self._protect(too_deep, "its path is too long for jail to check what is below it")
            self.begin_watching(launcher, is_urgent=lambda _: False)

    def before_use(self, last: bool) -> None:
        if self.opener.is_this_process:  # A forked worker could mount nothing.
            super().before_use(last)

    def extend(self, watch: Watch) -> None:
        watch.cover(self._checked)

    def check(self, changed: set[str] | None) -> None:
        assert self._plan.spec.id_maps
        ctimes, unsafe = dict[str, int](), []
        for each in self._walks:
            each.refresh(changed)
            ctimes |= each.ctimes()
        for path, ctime in ctimes.items():
            if not ctime or ctime != self._checked.get(path):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    unsafe += [path] if foreign.is_unsafe(path, self._plan.spec.id_maps) else []
        self._checked = ctimes
        self._protect(unsafe, _IS_FOREIGN)

    def _protect(self, directories: list[str], reason: str) -> None:
        rules = []
        for path in sorted(directories):
            rule = Rule(path, Access.PROTECT, reason, Rank.SAFEGUARD)
            is_new = self._protected.isdisjoint((path, *ancestors(path)))
            if is_new and planning.added(self._plan, rule):  # Else the jail cannot write it anyway.
                self._protected.add(path)
                rules.append(rule)
        self._covers.restrict(list(rules), is_told=True)
        for rule in rules:
            self.warn(f"{rule.path} is read-only in this jail, as {reason}")
