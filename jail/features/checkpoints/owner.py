"""Keeping a checkpoint before a jail's first use, and further ones as its work goes on."""

import contextlib
import os
import threading
from collections.abc import Iterator

from jail.errors import JailError
from jail.features.checkpoints.storage import listing
from jail.features.checkpoints.storage.store import Checkpoint, Occasion, Store
from jail.features.checkpoints.storage.taking import (
    LARGEST_FILE,
    MOST_NEW_BYTES,
    Marks,
    WholeWorkspace,
)
from jail.features.git.owner.part import PrivateRepositories
from jail.features.git.storage.setup import name_for
from jail.features.git.storage.trees import Trees
from jail.linux.locks import Lock
from jail.owner.part import Finished, Opening, Part
from jail.owner.ticker import Ticker
from jail.plan.file_marks import is_settled
from jail.plan.rules import within
from jail.policy.patterns import is_pattern

_AFTER_A_USE, _WHILE_IN_USE = 2.0, 30.0  # Seconds.
_MOST_NAMES, _MOST_OF_A_COMMAND = 6, 200


class Checkpoints(Part):
    def __init__(self, opening: Opening) -> None:
        self._git = next(part for part in opening.parts if isinstance(part, PrivateRepositories))
        self._workspace, self._warn = opening.plan.workspace, opening.warn
        self._patterns = list(filter(is_pattern, opening.plan.profile.hide))
        self._ticker = Ticker("jail-checkpoint", self._take_meanwhile, _AFTER_A_USE, _WHILE_IN_USE)
        self._turn = threading.Lock()
        self._has_begun, self._changed = False, 0
        self._store = Store(opening.plan.host.state_dir, self._workspace)
        self._first: Checkpoint | None = None
        self._in_use: Lock | None = None

    def before_use(self, last: bool) -> None:
        if self._needs_one():
            with self._turn:
                if self._needs_one():
                    self._first, self._has_begun = self._take("jail"), True
        self._ticker.note_use()

    def _needs_one(self) -> bool:
        """At the first use, and after an apply or undo, or `jail undo` would go back to those."""
        if not self._has_begun:
            return True
        with contextlib.suppress(JailError, OSError):
            if (changed := os.stat(self._store.directory).st_ctime_ns) != self._changed:
                latest = next((c for c in self._store.checkpoints() if c.occasion != "work"), None)
                if latest is None or latest.occasion != "jail":
                    return True
                self._changed = changed if is_settled(changed) else 0
        return False

    def _take_meanwhile(self) -> None:
        self._take("work")

    def _take(self, occasion: Occasion) -> Checkpoint | None:
        try:
            self._in_use = self._in_use or self._store.use()
            with self._git.live_trees() as trees:
                marks, hidden = dict(self._marks(trees)), trees.setup.hidden_in(self._workspace)
            whole = WholeWorkspace(trees.setup, self._patterns, trees.walk)
            last = next(whole.store.checkpoints(), None)
            taken = whole.take(marks, hidden, occasion)
        except (JailError, OSError) as error:
            if occasion == "jail":
                self._warn(f"no checkpoint was kept, so `jail undo` cannot undo this jail: {error}")
            return None
        if taken and (new := [p for p in taken.too_large if not last or p not in last.too_large]):
            limits = f"files of up to {LARGEST_FILE >> 20}M, and {MOST_NEW_BYTES >> 30}G at once"
            if any(map(listing.is_too_deep, new)):
                limits += f", in paths of up to {listing.DEEPEST} names and {listing.LONGEST} bytes"
            self._warn_of_unsaved(new, f"a checkpoint takes {limits}")
        if occasion == "jail" and whole.unreadable:
            self._warn_of_unsaved(whole.unreadable, "you may not read them")
        return taken

    def _warn_of_unsaved(self, paths: list[str], why: str) -> None:
        more = f" and {len(paths) - _MOST_NAMES} more" if len(paths) > _MOST_NAMES else ""
        self._warn(f"`jail undo` cannot bring back {', '.join(paths[:_MOST_NAMES])}{more}: {why}")

    def _marks(self, trees: Trees) -> Iterator[tuple[str, Marks]]:
        """The git feature has just looked at every directory, ref and index."""
        inside = (top for top in trees.walk.work_trees if within(top, self._workspace))
        times: dict[str, list[int]] = {top: [] for top in (self._workspace, *inside)}
        known, checkouts = trees.walk.directories, {c.work_tree: c for c in trees.checkouts}
        for top, ctimes in times.items():
            pending = [top]
            for path in pending:
                ctime, below = known.get(path, (0, ()))
                ctimes.append(ctime)
                pending += (each for each in below if each not in times)
            names = name_for(ctimes) if all(ctimes) else os.urandom(8).hex()
            yield top, Marks(names, checkouts[top].host_mark if top in checkouts else None)

    def mark(self) -> int:
        self._ticker.note_use(1)
        return 0

    def review(self, finished: Finished, mark: int) -> None:
        self._ticker.note_use(-1)
        if first := self._first:
            self._first = None
            with contextlib.suppress(OSError):
                self._store.amend(first._replace(about=finished.line[:_MOST_OF_A_COMMAND]))

    def close(self) -> None:
        self._ticker.close()
        if self._in_use:
            self._in_use.release()
