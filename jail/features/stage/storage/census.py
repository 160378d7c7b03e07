"""Which directories the workspace had when its jail opened, so that a swap can be told later.

Timestamps cannot show a swap: a directory that was moved in and then got a new file has the same
times as one in which the user only saved a file. So each directory's inode is noted, a few at the
launch and the rest in the background if the jail stays open.
"""

import collections
import contextlib
import os
import signal
import threading

from jail.features.stage.storage.store import Stored
from jail.linux.tree import Tree

FILE = "directories.json"
_AT_LAUNCH, _IN_BACKGROUND = 400, 2_000_000  # Budgets, in names read.
_COST_OF_A_DIRECTORY = 8  # For its lstat, and again for listing it.
_DELAY = 0.25


class Census:
    def __init__(self, workspace: str, began_ns: int) -> None:
        self._workspace, self._began = workspace, began_ns
        self._found: dict[str, tuple[int, int]] = {}  # Inode and mode.
        self._waiting = collections.deque([""])
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        top = os.lstat(workspace)
        self._device, self._found[""] = top.st_dev, (top.st_ino, top.st_mode)

    def take_at_launch(self) -> dict[str, tuple[int, int]]:
        self._take(_AT_LAUNCH)
        return dict(self._found)

    def continue_in_background(self, stage: Stored) -> None:
        if not self._waiting:
            return
        thread = threading.Thread(target=self._take_rest, args=[stage], name="jail-census")
        thread.daemon = True
        with contextlib.suppress(RuntimeError):  # No thread: doubtful cases become conflicts.
            thread.start()
            self._thread = thread

    def _take_rest(self, stage: Stored) -> None:
        # Signals must go to the caller's own threads.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        if not self._stop.wait(_DELAY):
            self._take(_IN_BACKGROUND)
            with contextlib.suppress(OSError):
                stage.write(FILE, self._found)

    def _take(self, budget: int) -> None:
        """Breadth first. A directory in which the budget runs out stays first in line."""
        while self._waiting and budget > 0 and not self._stop.is_set():
            try:
                budget = self._list(self._waiting[0], budget - _COST_OF_A_DIRECTORY)
            except OSError:
                self._waiting.popleft()
                continue
            if budget > 0:
                self._waiting.popleft()

    def _list(self, path: str, budget: int) -> int:
        """Returns what is left of the budget."""
        with Tree(self._workspace).directory(path) as fd, os.scandir(fd) as entries:
            for entry in entries:
                budget -= 1
                if entry.is_dir(follow_symlinks=False):
                    budget -= _COST_OF_A_DIRECTORY
                    self._note(os.path.join(path, entry.name), entry, fd)
                if budget <= 0 or self._stop.is_set():
                    return 0
        return budget

    def _note(self, path: str, entry: os.DirEntry[str], parent: int) -> None:
        if path in self._found:
            return
        found = entry.stat(follow_symlinks=False)
        # A move changes the ctime of the directory and of its new parent.
        if found.st_ctime_ns <= self._began or os.fstat(parent).st_ctime_ns <= self._began:
            self._found[path] = (found.st_ino, found.st_mode)
            if entry.name != ".git":  # The jail has a private one there.
                self._waiting.append(path)

    def finish(self, stage: Stored) -> None:
        """Add to the stage's facts what only this process knows."""
        self.close()
        with contextlib.suppress(FileNotFoundError):
            # Two btrfs snapshots share inode numbers. Device numbers hold only until a reboot.
            if os.lstat(self._workspace).st_dev != self._device:
                stage.facts["directories"][""] = (-1, 0)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread and thread.is_alive():  # A forked worker has no such thread.
            self._stop.set()
            if thread is not threading.current_thread():  # A finalizer can run in any thread.
                thread.join()
