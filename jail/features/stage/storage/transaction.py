"""Changing the workspace so that a kill at any point loses nothing.

1. New files are written under temporary names.
2. Each is swapped with the file that it replaces, and a file to delete is renamed. What comes out
   is checked, so a save by the host in the same instant is noticed and put back.
3. When all have been swapped, the journal is renamed, and only then are the old files removed.

`settle` takes back an apply that did not reach 3, and finishes one that did.
"""

import contextlib
import itertools
import os
import stat
from typing import NamedTuple

from jail.features.stage.storage import store
from jail.features.stage.storage.changes import MAX_DEPTH, temporary_prefix
from jail.features.stage.storage.store import Stored
from jail.linux import files
from jail.linux.tree import Tree, kind_of, version_of

_OPEN, _COMMITTED = "applying.json", "applied.json"


class Overtaken(Exception):
    """The host changed a file while apply was at work."""


class Step(NamedTuple):
    """Stored as an array, in this order. `old` and `new` come from `version_of`."""

    path: str
    temporary: str  # Holds the new file before the step, and the old one after it.
    old: list[int] | None  # None for an addition.
    new: list[int] | None  # None for a deletion, and until the file is written.
    lasting: bool = False  # In format 2, a git object. It is never taken back.


class Transaction:
    def __init__(self, stage: Stored) -> None:
        self._stage, self._host = stage, Tree(stage.facts["workspace"])

    def record(self, steps: list[Step]) -> None:
        """Call before any of these steps' files is made."""
        if self._stage.facts["version"] != store.VERSION:  # Older releases ignore the journal.
            self._stage.facts["version"] = store.VERSION
            self._stage.save()
        self._stage.write(_OPEN, {"steps": steps}, sync=True)

    def commit(self) -> None:
        os.rename(f"{self._stage.directory}/{_OPEN}", f"{self._stage.directory}/{_COMMITTED}")

    def unlock(self, path: str) -> None:
        """A journal of format 2 names locks of git's, each a link that names the stage."""
        found = self._host.stat(path)
        ours = temporary_prefix(self._stage)
        if found and kind_of(found) == "link" and self._host.link(path) == ours:
            self._remove(path)

    def do(self, step: Step) -> None:
        """Carry out the step. If this raises, the caller must `undo` it."""
        if step.old is None:
            try:
                self._host.move(step.temporary, step.path)
            except FileExistsError:
                raise Overtaken from None
            return
        try:
            if step.new is None:
                self._host.move(step.path, step.temporary)
            else:
                self._host.exchange(step.temporary, step.path)
        except FileNotFoundError:
            raise Overtaken from None
        if self._host.version(step.temporary) != step.old or self.is_in_use(step.temporary):
            raise Overtaken

    def is_in_use(self, path: str) -> bool:
        """A directory that is not empty, or a file that a program has open for writing."""
        found = self._host.stat(path)
        with contextlib.suppress(PermissionError):
            if found and kind_of(found) == "directory":
                return bool(self._host.names(path))
            if found and kind_of(found) == "file":
                with self._host.open(path) as file:
                    return files.has_writer(file.fileno())
        return False

    def undo(self, step: Step) -> None:
        """Goes by what is on disk, so it can be repeated. It leaves alone what the host edited."""
        self._resume_exchange(step)
        aside, there = self._host.version(step.temporary), self._host.stat(step.path)
        is_ours = there is not None and version_of(there) == step.new
        if step.old is None:
            if is_ours and not aside and not step.lasting and not self.is_in_use(step.path):
                self._host.move(step.path, step.temporary)
        elif aside and step.new is None:
            with contextlib.suppress(FileExistsError, FileNotFoundError, NotADirectoryError):
                self._host.move(step.temporary, step.path)
        elif aside and aside != step.new and is_ours:
            self._host.exchange(step.temporary, step.path)
        there = self._host.stat(step.path)
        if there and version_of(there) == step.old:  # Our own rename moved its ctime.
            self._stage.facts.setdefault("restored", {})[str(there.st_ino)] = there.st_ctime_ns

    def clean(self, step: Step, *, committed: bool) -> None:
        """Remove the step's temporary name. What may exist nowhere else gets a plain name."""
        aside = self._host.version(step.temporary)
        if aside is None:
            return
        half_written = step.old is None and step.new is None
        spare = half_written or aside == step.new or (committed and aside == step.old)
        if spare and not (stat.S_ISDIR(aside[0]) and self.is_in_use(step.temporary)):
            self._remove(step.temporary)
            return
        name = os.path.join(os.path.dirname(step.temporary), os.path.basename(step.path)[:60])
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                self._host.move(step.temporary, plain := f"{name}.before-apply-{number}")
                self._stage.set_aside.append(plain)
                return

    def _remove(self, path: str) -> None:
        with self._host.parent(path) as (directory, name):
            try:
                os.unlink(name, dir_fd=directory)
            except IsADirectoryError:
                os.rmdir(name, dir_fd=directory)

    def _resume_exchange(self, step: Step) -> None:
        """Deal with the third name of an exchange that was made of three moves."""
        third = f"{step.temporary}~"
        if not (step.old and step.new and self._host.stat(third)):
            return
        for target in (step.temporary, step.path):
            with contextlib.suppress(FileExistsError):
                self._host.move(third, target)
                return
        self.clean(step._replace(temporary=third), committed=False)


def unlock_directories(stage: Stored, paths: set[str]) -> None:
    """Make read-only directories writable. Their modes are saved first, in case we are killed."""
    host, modes = Tree(stage.facts["workspace"]), {}
    for path in paths:
        with contextlib.suppress(OSError):
            found = host.stat(path)
            if found and stat.S_ISDIR(found.st_mode) and not found.st_mode & stat.S_IWUSR:
                modes[path] = found.st_mode
    if modes:
        stage.facts["unlocked"] = modes
        stage.save()
    for path, mode in modes.items():
        with contextlib.suppress(OSError):
            host.chmod(path, stat.S_IMODE(mode) | stat.S_IWUSR)


def _relock_directories(stage: Stored) -> None:
    host = Tree(stage.facts["workspace"])
    for path, mode in stage.facts.pop("unlocked", {}).items():
        with contextlib.suppress(OSError):
            if (found := host.stat(path)) and found.st_mode == mode | stat.S_IWUSR:
                host.chmod(path, stat.S_IMODE(mode))


def settle(stage: Stored) -> None:
    """Leave the workspace as before an apply, or as after it. It works on a full disk."""
    transaction, done = Transaction(stage), stage.read(_COMMITTED)
    journal = done or stage.read(_OPEN)
    if not journal and "unlocked" not in stage.facts:
        _remove_format_1_leftovers(stage)
        return
    steps = [Step(*step) for step in journal["steps"]] if journal else []
    if not done:
        for step in reversed(steps):
            if step.old or step.new:
                transaction.undo(step)
    for path in journal.get("locks", ()) if journal else ():
        transaction.unlock(path)
    for step in steps:
        transaction.clean(step, committed=bool(done))
    _relock_directories(stage)
    _remove_format_1_leftovers(stage)
    try:
        stage.save()
    except OSError as error:
        if error.errno in store.DISK_FULL:
            return  # The journal stays, so the next call notes again what this one restored.
        raise
    if journal:
        os.unlink(f"{stage.directory}/{_COMMITTED if done else _OPEN}")


def _remove_format_1_leftovers(stage: Stored) -> None:
    """Format 1 kept no journal, and wrote each new file under one name beside the old one."""
    if stage.facts["version"] != 1:
        return
    host = Tree(stage.facts["workspace"])
    for directory, below, _ in os.walk(stage.upper):
        path = os.path.join(directory[len(stage.upper) + 1 :], temporary_prefix(stage))
        if path.count("/") > MAX_DEPTH:
            below.clear()
        with contextlib.suppress(OSError), host.parent(path) as (fd, name):
            os.unlink(name, dir_fd=fd)
