"""Opening, for one look, the directories that a command has made unlistable.

The host's git can still enter such a directory, so jail must search it too.
"""

import contextlib
import fcntl
import os

from jail.features.git.storage.setup import Setup, name_for
from jail.features.git.storage.survey import Paused
from jail.linux import locks
from jail.linux.opened_directories import OpenedDirectories
from jail.plan.rules import ancestors, within
from jail.plan.walk import Walk


class BarredDirectories(contextlib.ExitStack):
    """All that it pauses, locks or opens stays so until the `with` block ends."""

    def __init__(self, given: Setup, walk: Walk, paused: Paused, *, may_give_up: bool) -> None:
        """With `may_give_up`, it raises TimeoutError if another jail's turn does not end."""
        super().__init__()
        self._setup, self._walk, self._paused = given, walk, paused
        self._may_give_up, self._is_paused = may_give_up, False
        self.has_found_any = False

    def pause_commands(self) -> None:
        if not self._is_paused:
            self._is_paused = True
            self.enter_context(self._paused())

    def open(self) -> None:
        """Those that the walk has found, and it searches them. Commands never see them open."""
        if not self._walk.barred_among(self._is_in_reach):
            return
        if not self.has_found_any:
            self.has_found_any = True
            self.pause_commands()
            with contextlib.suppress(*() if self._may_give_up else [OSError]):
                self._wait_for_turn()
        self._walk.open_barred(self._is_in_reach, self.enter_context(OpenedDirectories()))

    def search_again(self) -> None:
        """After a rename. The walk enters no `.git`, so one that was set aside may hold more."""
        self._walk.refresh()
        self.open()

    def _is_in_reach(self, directory: str) -> bool:
        """Whether a command's writes can land in it or below it, on the host."""
        writable = (path for path, is_writable in self._setup.writable.items() if is_writable)
        is_above = any(within(path, directory) for path in writable)
        return not self._setup.is_staged and (is_above or self._setup.may_write(directory))

    def _wait_for_turn(self) -> None:
        """Or a jail whose trees overlap these could close a directory during this look."""
        given = self._setup
        wanted = {above: fcntl.LOCK_SH for tree in given.trees for above in ancestors(tree)}
        wanted |= dict.fromkeys(given.trees, fcntl.LOCK_EX)
        for path in sorted(wanted):
            lock = f"{given.state_dir}/repositories/opening/{name_for(path)}"
            os.makedirs(lock, 0o700, exist_ok=True)
            self.enter_context(locks.Lock(lock).wait(wanted[path]))
