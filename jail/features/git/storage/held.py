"""A held directory: the jail has a copy, into which the user's edits flow.

What the jail changes there stays in the copy until `jail apply`.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from jail.errors import JailError, StageError
from jail.features.git.storage import layout, login_covers, origins, setup
from jail.features.git.storage.merging import Merge, Ways, mark
from jail.features.git.storage.setup import Setup
from jail.linux.tree import Tree
from jail.plan.rules import ancestors

MOST_FILES, MOST_BYTES = 10_000, 64 << 20
_PAST_VERSIONS = 32
_WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH  # Each side keeps its own.
# Is given a path, and its content and mode in the copy. True lets that change through unreviewed.
Reviewer = Callable[[str, bytes | None, int], bool]


class File(NamedTuple):
    """As it was at one reading. A command may be changing it, so what is checked must be this."""

    mode: int
    content: bytes | None  # A link's is its target. None if it is too large, or unreadable.
    version: str


class Waiting(NamedTuple):
    """A change by the jail. For a deletion, `found` and `version` are None."""

    path: str
    found: os.stat_result | None
    version: str | None
    is_conflict: bool  # The host has changed it too.


class Held:
    def __init__(
        self,
        host: Tree,
        copy: Tree,
        name: str,
        record: str,
        left_out: Collection[str],
        is_hidden: Callable[..., bool],
    ) -> None:
        """`name` is the directory or file in both trees. `left_out` are paths in them."""
        self.host, self.copy, self.name = host, copy, name
        self._record, self._left_out, self._is_hidden = record, left_out, is_hidden
        self.directories: list[str] = []  # On both sides, for a watcher.
        self.has_waiting = False  # As of the last `sync`.
        self.takes_new_files = True  # Whether the host's content may be copied in.

    def _files(self, tree: Tree) -> dict[str, os.stat_result]:
        files: dict[str, os.stat_result] = {}
        for path, found in tree.walk(self.name, self._left_out):
            if len(files) > MOST_FILES:
                raise JailError(f"{self.host.top}/{self.name} has more than {MOST_FILES} files")
            if stat.S_ISDIR(found.st_mode):
                self.directories.append(f"{tree.top}/{path}")
            elif stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode):
                files[path] = found
        return files

    def _merge(
        self, past: dict[str, dict[str, str]], listed: list[dict[str, os.stat_result]]
    ) -> Merge[str, str]:
        host, copy = (
            {path: read_file(tree, path, found).version for path, found in files.items()}
            for tree, files in zip((self.host, self.copy), listed, strict=True)
        )
        return Merge(past.get("host", {}), host, past.get("copy", {}), copy, Ways(outward=False))

    def sync(self, needs_no_review: Reviewer = lambda *_: False, also: object = None) -> list[str]:
        """Returns the paths that have begun to wait. A change of `also` has them reviewed again."""
        self.directories = []
        hosts_files = self._files(self.host)
        folders = [each.removeprefix(f"{self.host.top}/") for each in self.directories]
        listed, past = [hosts_files, self._files(self.copy)], setup.load(self._record)
        paths = (
            f"{t.top}/{p}"
            for t, files in zip((self.host, self.copy), listed, strict=True)
            for p in files
        )
        self.has_waiting = bool(past.get("told"))
        is_empty = not (past or any(listed) or folders[1:])
        if (now := mark(paths, also, folders)) == past.get("mark") or is_empty:
            return []
        merge = self._merge(past, listed)
        for path in (path for path, found in listed[0].items() if found.st_nlink > 1):
            layout.give_one_name(self.host, path)
        for path, version in merge.inward.items():
            if version is None or self.takes_new_files:
                merge.note_received(path, version if self._receive(path) else None)
            else:
                merge.postpone(path)
        known = self._receive_directories(folders, past.get("directories", []))
        # The versions that the host has had lately, to which a `git stash pop` may return.
        hosts = past.get("hosts", [])
        hosts = list(dict.fromkeys([*map(" ".join, merge.host.items()), *hosts]))
        waiting, is_written = [], bool(merge.inward)
        for path in sorted(merge.waiting, key=lambda path: path in listed[1]):  # Deletions first.
            is_alone = merge.host.get(path) == past.get("host", {}).get(path)
            is_alone = is_alone and not self._would_displace(path)
            file = read_file(self.copy, path, listed[1][path]) if path in listed[1] else None
            mode, content, version = file or (0, None, None)
            was_hosts = f"{path} {version}" in hosts
            is_whole = file is None or content is not None
            if (
                is_alone
                and is_whole
                and (was_hosts or needs_no_review(f"{self.host.top}/{path}", content, mode))
            ):
                _write(self.host, path, file)
                merge.note_sent(path, version)
                merge.note_received(path, version)
                is_written = True
            elif not _is_sample(path):
                waiting.append(path)
        self.has_waiting = bool(waiting)
        facts = {"host": merge.host_next, "copy": merge.jail_next, "told": waiting}
        facts["directories"] = known
        kept = hosts[: 2 * len(merge.host) + _PAST_VERSIONS]  # A stash may change every file.
        setup.save(self._record, facts | {"hosts": kept, "mark": None if is_written else now})
        return [f"{self.host.top}/{path}" for path in waiting if path not in past.get("told", ())]

    def _receive_directories(self, hosts: list[str], known: list[str]) -> list[str]:
        """The copy gains and loses empty ones as the host does. Returns those that have come."""
        if not self.takes_new_files:
            return known
        for path in set(hosts).difference(known):
            with contextlib.suppress(OSError):  # A command has put a file in its way.
                if not self._is_hidden(f"{self.host.top}/{path}", is_dir=True):
                    self.copy.make_directory(path)
        for path in sorted(set(known).difference(hosts, [self.name]), reverse=True):
            with contextlib.suppress(OSError), self.copy.parent(path) as (directory, name):
                os.rmdir(name, dir_fd=directory)
        return hosts

    def _receive(self, path: str) -> bool:
        """False if the copy now lacks it. It gets nothing secret, sparse, large or unreadable."""
        on_host = f"{self.host.top}/{path}"
        file = None if self._is_hidden(on_host) else _read_if_any(self.host, path)
        if file and (file.content is None or login_covers.has_login(on_host, file.content)):
            file = None
        _write(self.copy, path, file)
        return file is not None

    def _would_displace(self, path: str) -> bool:
        """Whether a file there would take the place of other files of the host's."""
        below = (each for each, found in self.host.walk(path) if not stat.S_ISDIR(found.st_mode))
        above = (self.host.kind(each) for each in ancestors(path))
        return any(each != path for each in below) or not {*above} <= {None, "directory"}

    def start_afresh(self, *, trusts_the_past: bool) -> None:
        """For an emptied host's directory. The past is the versions that it has had so far."""
        hosts = setup.load(self._record).get("hosts", []) if trusts_the_past else []
        setup.save(self._record, {"hosts": hosts})

    def waiting(self) -> Iterator[Waiting]:
        past, listed = setup.load(self._record), [self._files(self.host), self._files(self.copy)]
        merge = self._merge(past, listed)
        for path in sorted(path for path in merge.waiting if not _is_sample(path)):
            is_conflict = merge.host.get(path) != past.get("host", {}).get(path)
            yield Waiting(path, listed[1].get(path), merge.jail.get(path), is_conflict)

    def contents(self, change: Waiting) -> tuple[bytes | None, bytes | None]:
        """The host's, and the jail's."""
        old, new = _read_if_any(self.host, change.path), self._as_listed(change)
        return old.content if old else None, new.content if new else None

    def send(self, change: Waiting, given: Setup) -> None:
        file = self._as_listed(change)
        if self._would_displace(change.path):
            raise StageError("it would replace other files of yours; apply their deletion too")
        if file and file.content is None:
            kept = f"{self.copy.top}/{change.path}"
            raise StageError(f"it is sparse, too large or unreadable; if you trust it, copy {kept}")
        directory, name = os.path.split(change.path)
        if file and name == "config" and origins.can_be_marked(directory):
            file = self._marked_as_jails(change.path, file, given)
        for above in reversed(list(ancestors(change.path))) if file else ():
            if not self.host.stat(above):
                self.make_on_host(above)
        _write(self.host, change.path, file)

    def _marked_as_jails(self, config: str, file: File, given: Setup) -> File:
        """The copy gets the marks too, or the two sides would still differ."""
        if file.content is None or not stat.S_ISREG(file.mode):
            raise StageError("a repository's config must be a regular file")
        marked = origins.marked(given, file.content, self.host.read(config, MOST_BYTES))
        _write(self.copy, config, file := file._replace(content=marked))
        return file

    def make_on_host(self, path: str) -> None:
        """The directory is as private as the copy, since the user's files may return to it."""
        self.host.make_directory(path)
        if (copy := self.copy.stat(path)) and (made := self.host.stat(path)):
            self.host.chmod(path, stat.S_IMODE(made.st_mode) & (copy.st_mode | ~0o077))

    def _as_listed(self, change: Waiting) -> File | None:
        file = read_file(self.copy, change.path, change.found) if change.found else None
        if file and file.version != change.version:
            raise StageError(f"a command is changing {change.path}; try again")
        return file

    def discard(self) -> None:
        paths, past = [change.path for change in self.waiting()], setup.load(self._record)
        for path in paths:
            if self.takes_new_files:
                self._receive(path)
            else:  # To the next `sync` that may copy it, the host's file is then new.
                self.copy.remove(path)
                for side in ("host", "copy"):
                    past.get(side, {}).pop(path, None)
        if paths and not self.takes_new_files:
            setup.save(self._record, past | {"mark": None})
            with contextlib.suppress(OSError):  # An open jail's watcher hears this, and syncs.
                os.utime(f"{self.copy.top}/{self.name}", follow_symlinks=False)


def _is_sample(path: str) -> bool:
    """`git init` makes these, and git never runs them."""
    return path.startswith("hooks/") and path.endswith(".sample")


def read_file(tree: Tree, path: str, found: os.stat_result) -> File:
    content = None if stat.S_ISLNK(found.st_mode) else tree.read(path, MOST_BYTES)
    if stat.S_ISLNK(found.st_mode):
        with contextlib.suppress(OSError):  # It has just been replaced.
            content = os.fsencode(tree.link(path))
    digest = (
        f"{found.st_size} {found.st_mtime_ns}"
        if content is None
        else hashlib.sha256(content).hexdigest()
    )
    return File(found.st_mode, content, f"{found.st_mode & (0o170000 | stat.S_IXUSR):o} {digest}")


def _read_if_any(tree: Tree, path: str) -> File | None:
    return read_file(tree, path, found) if (found := tree.stat(path)) else None


def _write(target: Tree, path: str, file: File | None) -> None:
    if file is None or target.kind(path) == "directory":
        target.remove(path)
    if file and file.content is not None:
        for above in reversed(list(ancestors(path))):
            if target.kind(above) not in (None, "directory"):
                target.remove(above)
        old = target.stat(path)
        kept = old.st_mode & _WRITABLE_BY_OTHERS if old and stat.S_ISREG(old.st_mode) else 0
        target.write(path, file.content, file.mode & ~_WRITABLE_BY_OTHERS | kept)
