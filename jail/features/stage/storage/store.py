"""A stage on disk, in format 3: STATE/stages/ID/.

upper/, work/   overlayfs's.
git/, bases/    Private repositories; the host's files that merges start from.
stage.json      version, workspace, command: the format, the workspace's path, the first command.
                jail, began_ns, is_open: the latest jail, when it opened, and whether it has yet to
                    close the stage.
                created_ns: after a resume, when the first jail opened.
                carried: after a resume or an undo, each path's state (conflict, clash or present).
                who: labels for the audit log.
                executed: the paths that git's settings run.
                directories: each one's inode and mode at the launch. directories.json has more.
                host: the mode, ctime, links, inode, size and mtime of each path on the host when
                    the jail closed.
                modes, unlocked: the original modes of the files that jail made readable, and of the
                    directories that it made writable.
                restored: by inode, the ctime of each file that a rollback or an undo put back.
bases.json      By path, the host's file from which the staged one began.
aside/          The files that were applied before the rest, as `undoing` keeps them.
shown.json      After a diff while its jail was open: the version of each change that was shown.
applying.json   steps: each path, its temporary name, and its old and new file. It is renamed to
                    applied.json once all are swapped.

Formats 1 and 2 keep changes to .git among their files. They become format 3, with `has_git_files`,
when they are applied or resumed.
"""

import contextlib
import errno
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import Any

from jail.errors import JailError, StageError
from jail.features.git.storage import review
from jail.features.git.storage.setup import Setup
from jail.linux import atomic, coreutils, locks

VERSION = 3
_READABLE = (1, 2, 3)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_ID = re.compile(r"[0-9a-f]{12}")
DISCARDED = ".discarded"
# What overlayfs leaves in a stage that nothing was written to, deepest first.
_WHEN_EMPTY = ("upper", "work/work", "work")


def ids(state_dir: str) -> list[str]:
    try:
        return list(filter(_ID.fullmatch, os.listdir(f"{state_dir}/stages")))
    except FileNotFoundError:
        return []


def stored(state_dir: str) -> Iterator["Stored"]:
    for stage_id in ids(state_dir):
        with contextlib.suppress(StageError):  # Still being made, or just removed.
            yield Stored(state_dir, stage_id)


class Stored:
    def __init__(self, state_dir: str, stage_id: str, facts: dict[str, Any] | None = None) -> None:
        self.state_dir, self.id = state_dir, stage_id
        self.directory = f"{state_dir}/stages/{stage_id}"
        self.upper = f"{self.directory}/upper"
        self.git_store = f"{self.directory}/git"
        self.facts = facts or self._load()
        self.set_aside: list[str] = []  # Files of the host's that could not be put back.

    @property
    def workspace(self) -> str:
        return str(self.facts["workspace"])

    @property
    def is_spare(self) -> bool:
        """Whether its jail waits in a pool. It is empty, and nobody's latest stage."""
        return bool(self.facts.get("is_spare"))

    @property
    def created_ns(self) -> int:
        """When its first jail opened. `began_ns` is when its latest did."""
        return int(self.facts.get("created_ns", self.facts["began_ns"]))

    def reload(self) -> None:
        """Call after taking the lock, as whoever held it may have changed the facts."""
        self.facts = self._load()

    def has_git_changes(self) -> bool:
        """Call with the lock. It takes the look that a killed jail has not."""
        if given := Setup.of(os.path.realpath(self.git_store)):
            review.Review(given, is_closed=True)
        return review.is_waiting(self.git_store)

    def clear_volatile_mark(self) -> None:
        """overlayfs refuses a work directory that a `volatile` mount has used, until this goes."""
        os.makedirs(f"{self.directory}/work", 0o700, exist_ok=True)
        _remove_volatile_mark(self.directory)

    def _load(self) -> dict[str, Any]:
        try:
            if not _ID.fullmatch(self.id):
                raise FileNotFoundError
            with open(f"{self.directory}/stage.json", "rb") as file:
                facts = json.load(file)
        except FileNotFoundError:
            raise StageError(f"there is no stage {self.id}; see `jail stages`") from None
        except ValueError as error:
            raise StageError(f"{self.directory}/stage.json is damaged: {error}") from None
        if not isinstance(facts, dict) or facts.get("version") not in _READABLE:
            raise StageError(
                f"stage {self.id} is not in format 1, 2 or 3, which this release reads"
            )
        if facts["version"] < 3:
            facts["has_git_files"] = True
        return facts

    @classmethod
    def create(
        cls, state_dir: str, stage_id: str, facts: dict[str, Any], owner: tuple[int, int] | None
    ) -> tuple["Stored", locks.Lock]:
        stage = cls(state_dir, stage_id, {"version": VERSION, "began_ns": time.time_ns(), **facts})
        with locks.directory(f"{state_dir}/stages"):  # Or `_sweep` could remove the new stage.
            _sweep(state_dir)
            os.mkdir(stage.directory)
            lock = stage.lock()
        os.chmod(stage.directory, 0o711)  # For --user. The directories above keep others out.
        for name in ("upper", "work"):
            os.mkdir(f"{stage.directory}/{name}", 0o700)
            if owner:
                os.chown(f"{stage.directory}/{name}", *owner)
        os.chmod(stage.upper, stat.S_IMODE(os.stat(facts["workspace"]).st_mode))
        stage.save()
        return stage, lock

    def save(self) -> None:
        self.write("stage.json", self.facts)

    def write(self, name: str, value: object, *, sync: bool = False) -> None:
        """Replace one of the stage's JSON files, whole or not at all."""
        path = f"{self.directory}/{name}"
        try:
            atomic.write(path, json.dumps(value).encode(), durable=sync, make_directory=False)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None

    def read(self, name: str) -> Any:
        """What `write` stored, or None."""
        try:
            with open(f"{self.directory}/{name}", "rb") as file:
                return json.load(file)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise StageError(f"{self.directory}/{name} is damaged: {error}") from None

    def failure(self, doing: str, error: OSError) -> StageError:
        message = f"cannot {doing} stage {self.id}: {error.strerror or error}"
        if error.filename:
            message += f" ({error.filename})"
        if error.errno in DISK_FULL and str(error.filename).startswith(self.directory):
            message += "; free space on the state directory's disk, or discard another stage"
        return StageError(message)

    def lock(self) -> locks.Lock:
        try:
            lock = locks.Lock(self.directory, os.O_DIRECTORY)
        except FileNotFoundError:
            raise StageError(f"there is no stage {self.id} any more") from None
        if not lock.take():
            lock.close()
            raise StageError(f"stage {self.id} is in use: close its jail first")
        return lock

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self.lock():
            self.reload()
            yield

    def remove(self) -> None:
        """Renamed first, so that a half-removed stage is never taken for one with fewer changes."""
        os.rename(self.directory, doomed := self.directory + DISCARDED)
        with contextlib.suppress(OSError):
            _remove_volatile_mark(doomed)
            for name in _WHEN_EMPTY:
                os.rmdir(f"{doomed}/{name}")
            os.unlink(f"{doomed}/stage.json")
            os.rmdir(doomed)
            return
        _remove_discarded(os.path.dirname(doomed))


def _remove_volatile_mark(directory: str) -> None:
    work = f"{directory}/work/work"
    incompat, volatile = f"{work}/incompat", f"{work}/incompat/volatile"
    with contextlib.suppress(FileNotFoundError):
        for path in (work, incompat, volatile):  # overlayfs makes them with mode 0.
            os.chmod(path, 0o700)
        os.unlink(f"{volatile}/dirty")
    for path in (volatile, incompat):
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(path)


def _remove_discarded(stages: str) -> None:
    trees = [f"{stages}/{name}" for name in os.listdir(stages) if name.endswith(DISCARDED)]
    coreutils.remove(*trees)


def _sweep(state_dir: str) -> None:
    """Remove the empty stages of callers that were killed, and what they were removing."""
    for stage_id in ids(state_dir):
        stage = Stored(state_dir, stage_id, {"version": VERSION})
        with contextlib.suppress(JailError, OSError):
            saved = os.path.exists(f"{stage.directory}/stage.json")
            if saved and (os.listdir(stage.upper) or review.is_waiting(stage.git_store)):
                continue
            with stage.lock():
                if not saved or not (os.listdir(stage.upper) or stage.has_git_changes()):
                    stage.remove()
    if any(name.endswith(DISCARDED) for name in os.listdir(f"{state_dir}/stages")):
        _remove_discarded(f"{state_dir}/stages")
