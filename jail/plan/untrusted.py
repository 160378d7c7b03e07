"""The record of every tree that a jail was ever able to write.

Each tree has a file in the state directory that is named for a hash of its path, and holds the
path. An empty file beside it is named for the directory's identity, so it holds after a rename.
That a file exists is all that a launch asks, once for each ancestor of a path. It never lists them.
"""

import contextlib
import os
import shlex
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import NamedTuple

from jail import places
from jail.errors import SetupError
from jail.linux import atomic
from jail.linux.descriptors import closing
from jail.plan.host import Host
from jail.plan.machine import Machine
from jail.plan.rules import ancestors, within
from jail.policy.profile_files import MAX_BYTES
from jail.text import printable

_FOLDER = "untrusted-v1"
_BY_PATH, _BY_IDENTITY, _APPROVED = "path-", "inode-", "approved-"
_MAX_PATH = 1 << 16


class RecordedTree(NamedTuple):
    path: str
    since: float


def reason(tree: str) -> str:
    """Why something in `tree` is not trusted, and what to do."""
    return (
        f"an earlier jail could write {tree}; "
        f"look it over, then run `jail untrusted clear {shlex.quote(tree)}`"
    )


def outermost(paths: Iterable[str]) -> list[str]:
    unique = set(paths)
    return sorted(path for path in unique if unique.isdisjoint(ancestors(path)))


def _names(machine: Machine, tree: str) -> list[str]:
    names = [_BY_PATH + sha256(os.fsencode(tree)).hexdigest()]
    if identity := machine.directory_identity(tree):
        names.append(_BY_IDENTITY + identity)
    return names


def _folders(host: Host) -> list[str]:
    """The records that count, the one in use first."""
    states = (host.resolve(state) for state in host.state_dirs)
    return list(dict.fromkeys(f"{state.path}/{_FOLDER}" for state in states))


class Record:
    """It asks through `host`, so a plan goes stale only when an answer that it used changes."""

    def __init__(self, host: Host, *, others_only: bool = False) -> None:
        """With `others_only`, it leaves out the record in the state directory that is in use."""
        self._host, self._folders = host, _folders(host)
        self._in_use = self._folders[0]
        if others_only:
            del self._folders[0]
        self._answers: dict[str, bool] = {}
        self._trees_above: dict[str, str | None] = {}  # For the names in each directory.

    def tree_of(self, path: str) -> str | None:
        """The outermost recorded tree that holds `path`, whose directories must not be links."""
        directory = path.rpartition("/")[0]
        if directory not in self._trees_above:
            outermost_first = reversed(list(ancestors(path)))
            self._trees_above[directory] = next(filter(self._has, outermost_first), None)
        return self._trees_above[directory] or (path if self._has(path) else None)

    def _has(self, tree: str) -> bool:
        if tree not in self._answers:
            names = _names(self._host.machine, tree)
            entries = [f"{folder}/{name}" for name in names for folder in self._folders]
            self._answers[tree] = any(map(self._host.exists, entries))
            if self._in_use in self._host.barred and os.path.isdir(self._in_use):
                folder = printable(self._in_use)
                raise SetupError(f"cannot read which trees are untrusted: {folder} is barred")
        return self._answers[tree]


def _approval(host: Host, file: str) -> str:
    content = os.fsencode(file) + b"\0" + host.read(file, MAX_BYTES)
    return _APPROVED + sha256(content).hexdigest()


def is_approved(host: Host, file: str) -> bool:
    return host.exists(f"{_folders(host)[0]}/{_approval(host, file)}")


def approve(host: Host, file: str) -> None:
    """Trust a profile for as long as its content stays the same, whatever tree it is in."""
    _create(_folders(host)[0], _approval(host, file), "")


def add(trees: Iterable[str]) -> None:
    """Call before a jail that can write `trees` starts. Raises OSError if it cannot be noted."""
    folder = f"{places.state_dir()}/{_FOLDER}"
    for tree in trees:
        for name in _names(Machine(), tree):
            _create(folder, name, tree if name.startswith(_BY_PATH) else "")


def _create(folder: str, name: str, text: str) -> None:
    if not os.path.lexists(f"{folder}/{name}"):
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        atomic.write(f"{folder}/{name}", os.fsencode(text))


def entries(host: Host) -> Iterator[RecordedTree]:
    """Every recorded tree, under the path that it had then. Slow, so not for a launch."""
    for folder in filter(os.path.isdir, _folders(host)):
        for name in os.listdir(folder):
            if name.startswith(_BY_PATH):
                with contextlib.suppress(FileNotFoundError):  # It has just been cleared.
                    yield _entry(f"{folder}/{name}")


def _entry(file: str) -> RecordedTree:
    with closing(os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as fd:
        return RecordedTree(os.fsdecode(os.read(fd, _MAX_PATH)), os.fstat(fd).st_mtime)


def clear(host: Host, top: str) -> list[str]:
    """Forget `top` and the recorded trees below it. Returns those that were recorded."""
    below = {entry.path for entry in entries(host) if within(entry.path, top)}
    cleared = set()
    for tree in {top, *below}:
        names = _names(host.machine, tree)
        # A jail may have put a link on the way since, which would lead to another tree's identity.
        if os.path.realpath(tree) != tree:
            del names[1:]
        for path in (f"{folder}/{name}" for name in names for folder in _folders(host)):
            if os.path.lexists(path):
                os.unlink(path)
                cleared.add(tree)
    return sorted(cleared)
