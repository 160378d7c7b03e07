"""Bringing the chosen changes into the workspace as one transaction. The stage is only read."""

import contextlib
import enum
import os
import stat
from collections.abc import Iterator

from jail.features.stage.api import reasons
from jail.features.stage.api.choice import Choice
from jail.features.stage.storage import old_git, transaction
from jail.features.stage.storage.changes import Change, Comparison, temporary_prefix
from jail.features.stage.storage.store import Stored
from jail.features.stage.storage.transaction import Overtaken, Step, Transaction
from jail.linux import content
from jail.linux.descriptors import write_all
from jail.linux.tree import version_of
from jail.plan.rules import ancestors

_MAX_COPIED_LINK = 64 << 10  # A larger file with several names keeps them as hard links.

_Failures = list[tuple[Change, str]]


def perform(stage: Stored, trees: Comparison, choice: Choice) -> None:
    """What fails is left out of `choice`, with all that depends on it."""
    if not choice.files:
        return
    try:
        _Applier(stage, trees, choice).run()
    finally:
        transaction.settle(stage)
    for change in reversed(choice.files):  # Last, as a mode may shut us out.
        if change.kind == "directory" and change.action != "deleted":
            try:
                found = trees.host.stat(change.path)  # A new one inherits its parent's set-gid bit.
                set_gid = found.st_mode & stat.S_ISGID if found else 0
                trees.host.chmod(change.path, change.mode | set_gid)
            except OSError as error:
                choice.leave([(change, _describe(error))])


def _describe(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else str(error)


class _Phase(enum.IntEnum):
    MAKING_WAY = enum.auto()  # Deletions of what another kind of file replaces.
    NEW_DIRECTORIES = enum.auto()
    GIT_OBJECTS = enum.auto()  # In a stage of format 1 or 2, before the refs that lead to them.
    FILES = enum.auto()
    DELETED_FILES = enum.auto()
    DELETED_DIRECTORIES = enum.auto()


class _Applier:
    def __init__(self, stage: Stored, trees: Comparison, choice: Choice) -> None:
        self._stage, self._trees, self._choice = stage, trees, choice
        self._transaction = Transaction(stage)
        changes = [c for c in choice.files if (c.kind, c.action) != ("directory", "changed")]
        self._added = {change.path for change in changes if change.action == "added"}
        self._coming_or_going = {change.path for change in changes if change.action != "changed"}
        self._written: dict[int, str] = {}  # Temporary names, by staged inode.
        prefix = f"{temporary_prefix(stage)}-{os.urandom(4).hex()}"  # No jail can know it.
        self._steps: dict[Change, Step] = {}
        for number, change in enumerate(sorted(changes, key=self._phase)):
            temporary = os.path.join(self._lasting_directory(change.path), f"{prefix}-{number}")
            self._steps[change] = Step(change.path, temporary, None, None)

    def _lasting_directory(self, path: str) -> str:
        return next((above for above in ancestors(path) if above not in self._coming_or_going), "")

    def _phase(self, change: Change) -> _Phase:
        if change.action != "deleted":
            if change.kind == "directory":
                return _Phase.NEW_DIRECTORIES
            return _Phase.GIT_OBJECTS if old_git.is_object(change.path) else _Phase.FILES
        if any(path in self._added for path in (change.path, *ancestors(change.path))):
            return _Phase.MAKING_WAY
        return _Phase.DELETED_DIRECTORIES if change.kind == "directory" else _Phase.DELETED_FILES

    def run(self) -> None:
        directories = {os.path.dirname(change.path) for change in self._steps}
        directories.update(c.path for c in self._steps if c.action == "deleted")
        transaction.unlock_directories(self._stage, directories)
        self._transaction.record(list(self._steps.values()))
        self._choice.leave(list(self._prepare_all()))
        self._transaction.record(list(self._steps.values()))
        # Checked first, so that only a change in the very same instant has to be taken back.
        self._choice.leave([(c, why) for c in self._wanted() if (why := self._obstacle(c))])
        while failures := self._swap_all():
            self._choice.leave(failures)
        self._transaction.commit()

    def _wanted(self) -> list[Change]:
        wanted = set(self._choice.files)
        return [change for change in self._steps if change in wanted]

    def _prepare_all(self) -> Iterator[tuple[Change, str]]:
        for change, step in self._steps.items():
            seen = self._trees.baseline.seen(change.path)
            old = version_of(seen) if seen and change.action != "added" else None
            if change.action == "deleted":
                self._steps[change] = step._replace(old=old)
                continue
            try:
                self._prepare(change, step.temporary)
            except OSError as error:
                with contextlib.suppress(OSError):  # Free its space: the next file may fit.
                    self._transaction.clean(step, committed=False)
                yield change, _describe(error)
            else:
                new = self._trees.host.version(step.temporary)
                self._steps[change] = step._replace(old=old, new=new)

    def _prepare(self, change: Change, temporary: str) -> None:
        host = self._trees.host
        with host.parent(temporary) as (directory, name):
            if change.kind == "directory":
                os.mkdir(name, change.mode | 0o700, dir_fd=directory)
            elif change.kind == "link":
                os.symlink(self._trees.staged.link(change.path), name, dir_fd=directory)
            else:
                self._write(change, temporary, directory, name)
            if os.geteuid() == 0:
                replaced = host.stat(change.path) if change.action == "changed" else None
                model = replaced or os.fstat(directory)
                os.chown(name, model.st_uid, model.st_gid, dir_fd=directory, follow_symlinks=False)

    def _write(self, change: Change, temporary: str, directory: int, name: str) -> None:
        with self._trees.staged.open(change.path) as staged:
            found = os.fstat(staged.fileno())
            # A second name for a file that the host executes would be a way to edit it unseen.
            shared = found.st_blocks * 512 > _MAX_COPIED_LINK and not change.executed
            shared = shared and not change.merged
            if shared and found.st_ino in self._written:
                with self._trees.host.parent(self._written[found.st_ino]) as (source, first):
                    os.link(
                        first, name, src_dir_fd=source, dst_dir_fd=directory, follow_symlinks=False
                    )
                return
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory)
            with open(fd, "wb"):
                if change.merged:
                    write_all(fd, self._trees.merges[change.path])
                else:
                    content.copy(staged.fileno(), fd)
                os.fchmod(fd, change.mode)
                os.fsync(fd)
            if shared:
                self._written[found.st_ino] = temporary

    def _obstacle(self, change: Change) -> str | None:
        if change.action == "added":
            return None
        try:
            if not self._trees.baseline.is_as_seen(change.path):
                return reasons.CONFLICT
            if change.kind == "file" and self._transaction.is_in_use(change.path):
                return reasons.BEING_WRITTEN
        except OSError as error:
            return _describe(error)
        return None

    def _swap_all(self) -> _Failures:
        """If any step fails, all are taken back."""
        done: list[Step] = []
        failures: _Failures = []
        for change in self._wanted():
            if why := self._swap(change):
                failures.append((change, why))
            else:
                done.append(self._steps[change])
        if failures:
            for step in reversed(done):
                self._transaction.undo(step)
        return failures

    def _swap(self, change: Change) -> str | None:
        step = self._steps[change]
        if self._is_already_there(change, step):
            return None
        if change.action != "added" and not self._trees.baseline.is_as_seen(change.path):
            return reasons.CONFLICT
        try:
            if change.kind == "directory" and step.old and self._transaction.is_in_use(step.path):
                return reasons.NOT_EMPTY
            self._transaction.do(step)
        except (Overtaken, OSError) as error:
            self._transaction.undo(step)
            return _describe(error) if isinstance(error, OSError) else reasons.CONFLICT
        return None

    def _is_already_there(self, change: Change, step: Step) -> bool:
        """Whether the host has made this directory too. Directories merge."""
        is_new_directory = change.kind == "directory" and not step.old
        return is_new_directory and self._trees.host.kind(change.path) == "directory"
