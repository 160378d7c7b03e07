"""Gitlinks. The host's `git status` enters each, so no command may put a repository at one."""

import contextlib
import os
from collections.abc import Callable, Iterator

from jail.features.git.messages import Mount
from jail.features.git.storage import setup
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.survey import Paused, Survey
from jail.linux.tree import Tree
from jail.plan.rules import ancestors


class Submodules:
    """`mount_now` gives the jail all that `mounts` lists."""

    def __init__(
        self, given: Setup, survey: Survey, mount_now: Callable[[], None], paused: Paused
    ) -> None:
        self._paused = paused
        self._setup, self._survey, self._mount_now = given, survey, mount_now
        self._store = Tree(given.store, given.owner)
        self.admitted: set[str] = set()  # Those that are about to cross.

    def gitlinks(self) -> set[str]:
        checkouts = (c for each in self._survey.repositories.values() for c in each.checkouts)
        listed = {
            f"{checkout.work_tree}/{name}"
            for checkout in checkouts
            if checkout.work_tree
            for name in checkout.past.get("gitlinks", ())
        }
        return set(filter(self._setup.may_write, listed | self.admitted))

    def admit(self, path: str) -> bool:
        """Whether a new gitlink may cross: its repository is clean or absent, and will stay so."""
        dot_git = f"{path}/.git"
        if os.path.normpath(path) != path or ".git" in path.removeprefix(
            self._setup.workspace
        ).split("/"):
            return False
        if not self._is_clean(path):
            return False
        with self._paused():  # `git submodule update` may be about to fill it.
            if not self._is_clean(path):
                return False
            try:
                Tree("", self._setup.owner).make_directory(path)
            except OSError:
                return False
            self.admitted.add(path)
            self._mount_now()
        is_as_vetted = self._survey.record.has(dot_git) or not HOST.stat(dot_git)
        return HOST.kind(path) == "directory" and is_as_vetted

    def _is_clean(self, path: str) -> bool:
        return path in self._survey.git_dirs or not HOST.stat(f"{path}/.git")

    def _empty(self) -> list[str]:
        return sorted(self.gitlinks() - self._survey.git_dirs.keys())

    def hand_over(self) -> bool:
        """Move to the host each work tree that the jail has filled. Call while no command runs."""
        filled = [path for path in self._empty() if self._store.stat(f"{_stand_in(path)}/.git")]
        for path in filled:
            if HOST.kind(path) == "directory" and not HOST.names(path):
                made = self._store.below(_stand_in(path))
                for name in made.names(""):
                    if name != ".git":
                        made.copy(name, Tree(path, self._setup.owner), name)
                self._survey.remake_or_set_aside(path, f"{made.top}/.git", 0, True)
                for name in made.names(""):
                    made.remove(name)
        return bool(filled)

    def mounts(self) -> Iterator[Mount]:
        """The jail has a stand-in for the empty directory of each submodule."""
        for path in self._empty():
            with contextlib.suppress(OSError):
                Tree("", self._setup.owner).make_directory(path)
            if HOST.kind(path) == "directory" and not HOST.names(path):
                os.makedirs(f"{self._setup.store}/work", 0o711, exist_ok=True)
                self._store.make_directory(_stand_in(path))
                yield Mount(path, "write", _stand_in(path))
            elif blocker := next((p for p in (path, *ancestors(path)) if HOST.stat(p)), None):
                yield Mount(blocker, "protect")


def _stand_in(path: str) -> str:
    return f"work/{setup.name_for(path)}"
