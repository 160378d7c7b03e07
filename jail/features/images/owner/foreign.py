"""Making each unsafe directory in a writable grant read-only: see images/foreign.py."""

import contextlib
import threading

from jail.errors import JailError, SetupError
from jail.features.covers.owner.part import Covers
from jail.features.covers.plan import planning
from jail.features.images import foreign
from jail.linux.opener import Opener
from jail.owner.launcher import Launcher
from jail.owner.part import Opening, Part
from jail.owner.watching import Watch
from jail.plan import walk
from jail.plan.draft import BARRED
from jail.plan.rules import Access, Rank, Rule, ancestors
from jail.protocol.launcher import JailEnded
from jail.text import printable

_MOST_WARNINGS = 10
_IS_FOREIGN = "you could not delete what the image's users write there"


class ForeignDirectories(Part):
    def __init__(self, opening: Opening) -> None:
        self._plan = plan = opening.plan
        self._covers = next(part for part in opening.parts if isinstance(part, Covers))
        sources = {step.source for step in plan.spec.writable_on_host if step.source[:1] == "/"}
        trees = [tree for tree in sources if sources.isdisjoint(ancestors(tree))]
        state_dir = plan.host.resolve(plan.host.state_dir).path
        self._walks = [walk.shared(state_dir, [tree]) for tree in trees if plan.spec.id_maps]
        self._lock, self._opener = threading.RLock(), Opener()
        self._checked: dict[str, int] = {}  # The ctime that each directory had then.
        self._protected: set[str] = set()
        self._watch: Watch | None = None
        self._warnings: list[str] = []

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher
        if self._walks:
            self._protect_unsafe(None)
            # Only now, since a command may take a directory's permissions away for a moment.
            barred = [path for each in self._walks for path in each.barred]
            self._protect(barred, BARRED)
            too_deep = [path for each in self._walks for path in each.too_deep]
            self._protect(too_deep, "its path is too long for jail to check what is below it")
            self._watch = Watch(self._look_meanwhile, is_urgent=lambda _: False)

    def before_use(self, last: bool) -> None:
        if self._opener.is_this_process:
            self._look(may_add_watches=False)
        if self.failure:
            raise SetupError(f"the jail has ended: {self.failure}")

    def _look_meanwhile(self) -> bool:
        self._look(may_add_watches=True)
        return False

    def _look(self, *, may_add_watches: bool) -> None:
        with self._lock:
            if (watch := self._watch) is None or (changed := watch.take()) == set():
                return
            try:
                self._protect_unsafe(changed)
            except (JailError, OSError) as error:
                self.failure = f"another user's directory could not be protected: {error}"
                self._launcher.kill(JailEnded(self.failure))
                return
            if may_add_watches or watch.is_complete:
                watch.cover([], [], owners=self._checked)

    def _protect_unsafe(self, changed: set[str] | None) -> None:
        """`changed` is None if any directory may have changed."""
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
        self._covers.restrict(dict.fromkeys(rules, ""), is_told=True)
        for rule in rules:
            self._warnings.append(printable(f"{rule.path} is read-only in this jail, as {reason}"))

    def take_warnings(self) -> list[str]:
        taken, self._warnings = self._warnings, []
        return taken[:_MOST_WARNINGS]

    def close(self) -> None:
        if watch := self._watch:
            watch.close()
        with self._lock:
            self._watch = None
