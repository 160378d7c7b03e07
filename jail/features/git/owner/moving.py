"""Noticing that the host has moved a jail's trees. The jail keeps them, and our paths do not."""

import contextlib
import os

from jail.features.git.storage.setup import Setup
from jail.features.git.storage.trees import Trees
from jail.plan.rules import within


class OpenedTrees:
    """Has a descriptor of each, which follows a rename."""

    def __init__(self) -> None:
        self._opened: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._opened)

    def open(self, given: Setup) -> None:
        for path in {given.workspace, *given.trees}:
            with contextlib.suppress(OSError):
                self._opened[path] = os.open(path, os.O_PATH)

    def moves(self, trees: Trees) -> dict[str, str]:
        """The new path of the workspace, and of each tree with a repository, if it has one."""
        moves: dict[str, str] = {}
        for top, fd in self._opened.items():
            if (now := os.readlink(f"/proc/self/fd/{fd}")) != top and os.fstat(fd).st_nlink:
                has_repository = any(within(path, top) for path in trees.survey.repositories)
                moves |= {top: now} if has_repository or top == trees.setup.workspace else {}
        return moves

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.popitem()[1])
