"""The files with a login in a repository of the host's, and what a jail reads in their place.

This is for a repository that a jail sees with no private one over it. No link is followed: a jail
may have planted the repository, and a copy must never show what a link leads to.
Even `reader` loads this module, so it imports the rest of the feature only to parse a config.
"""

import contextlib
import functools
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jail.linux import content
from jail.linux.descriptors import closing
from jail.linux.tree import Tree
from jail.plan.file_marks import is_settled
from jail.plan.rules import ancestors, within
from jail.policy import git_logins
from jail.policy.executed import SETTINGS_FILES, is_git_directory
from jail.text import printable

_LARGEST_FILE, _LARGEST_REFLOG_COPY = 64 << 20, 1 << 18
_ROOM_FOR_COPIES = 16 << 20  # Of one repository. They are kept in memory.
_HOST = Tree("")
_OF_GIT_DIRS = ("modules", "worktrees")
_MOST_CONFIGS = 1024  # Of one git directory, with the files that they include.


class Verdict(NamedTuple):
    cover: str | None = None  # None if a jail may read the file. Empty if it gets none of it.
    includes: tuple[str, ...] = ()  # Or the target, if it is a link.


class Found(NamedTuple):
    covers: dict[str, str]  # What each file with a login reads as.
    configs: list[str]  # With the files that they include.
    directories: list[str]  # For a watcher.


class _Search:
    """One repository, with its submodules and worktrees. It rereads only changed files."""

    def __init__(self, root: str) -> None:
        self._root, self._known = root, dict[str, tuple[object, Verdict]]()
        self._last = 0.0, Found({}, [], [])

    def result(self, since: float | None) -> Found:
        began, found = self._last
        if since is None or began < since:
            began, look = time.monotonic(), _Look(self._known)
            look.search(self._root)
            found = Found(look.covers, look.configs, look.directories)
            self._last, self._known = (began, found), look.known
        return found


_search_of = functools.lru_cache(maxsize=1024)(_Search)  # For all plans and jails of this process.


def search(root: str, *, since: float | None = None) -> Found:
    """Search that repository, unless that has been done `since` then."""
    return _search_of(root).result(since)


def copy_of(path: str) -> str:
    """For a file whose cover is still mounted, though its login may be gone."""
    whole = _HOST.read(path, _ROOM_FOR_COPIES) or b""
    cover = (_judge_of(path) or _of_config)(whole).cover
    return os.fsdecode(whole) if cover is None else cover


def has_login(path: str, whole: bytes) -> bool:
    """For a file that is about to be copied by itself, and that may be part of a repository."""
    return bool((judge := _judge_of(path)) and judge(whole).cover is not None)


def _judge_of(path: str) -> Callable[[bytes], Verdict] | None:
    for git_dir in ancestors(path):
        name = path.removeprefix(f"{git_dir}/")
        judge = _of_config if name in SETTINGS_FILES else _OF_REFLOGS.get(name.split("/")[0])
        judge = _of_backup if _is_backup(name) else judge
        if judge and is_git_directory(functools.partial(_has, git_dir)):
            return judge
    return None


def _is_backup(name: str) -> bool:
    """Of a config, as editors and `sed -i.bak` leave one. Git renames its own lock at once."""
    is_like = name.lstrip(".#").startswith("config") and "/" not in name
    return is_like and name not in SETTINGS_FILES and not name.endswith(".lock")


def _has(directory: str, name: str) -> bool:
    return os.path.lexists(f"{directory}/{name}")


def grant_for(path: str) -> str:
    """What the user names to lift a cover. Git gives each new table of a reftable a new name."""
    return os.path.dirname(path) if os.path.dirname(path).endswith("/reftable") else path


def warning_for(path: str) -> str:
    """For an empty cover."""
    import shlex

    return printable(
        f"{path} is empty in the jail, as it may have a login that jail cannot take out, so git "
        f"may fail there; to grant it, add --read {shlex.quote(grant_for(path))}"
    )


class _Look:
    def __init__(self, known: dict[str, tuple[object, Verdict]]) -> None:
        self._known, self.known = known, dict[str, tuple[object, Verdict]]()
        self.covers: dict[str, str] = {}
        self.directories, self.configs = list[str](), list[str]()
        self._room = _ROOM_FOR_COPIES

    def search(self, root: str) -> None:
        pending = [root]
        for path in pending:
            with self._opened(path) as (directory, files, below):
                if "HEAD" in files:
                    self._git_dir(directory, path, files, below)
            # A submodule's name can have slashes.
            is_container = "HEAD" not in files and path != root
            pending += (f"{path}/{name}" for name in below if is_container or name in _OF_GIT_DIRS)

    def _git_dir(self, directory: int, path: str, files: list[str], below: list[str]) -> None:
        self._configs_of(path, [name for name in SETTINGS_FILES if name in files])
        for name in filter(_is_backup, files):
            if f"{path}/{name}" not in self.known:
                with contextlib.suppress(OSError):
                    self._judge(directory, name, f"{path}/{name}", _of_backup)
        for name in _OF_REFLOGS.keys() & below:
            self._all_below(f"{path}/{name}", _OF_REFLOGS[name])

    def _configs_of(self, git_dir: str, names: list[str]) -> None:
        pending = [f"{git_dir}/{name}" for name in names]
        for path in pending:
            self.configs.append(path)
            with contextlib.suppress(OSError), _HOST.parent(path) as (directory, name):
                for written in self._judge(directory, name, path, _of_config).includes:
                    file = os.path.normpath(os.path.join(os.path.dirname(path), written))
                    is_new = within(file, git_dir) and file not in pending
                    if is_new and len(pending) < _MOST_CONFIGS:
                        pending.append(file)
                        self.directories.append(os.path.dirname(file))

    def _all_below(self, top: str, judge: Callable[[bytes], Verdict]) -> None:
        pending = [top]
        for path in pending:
            with self._opened(path) as (directory, files, below):
                for name in files:
                    with contextlib.suppress(OSError):
                        self._judge(directory, name, f"{path}/{name}", judge)
            pending += (f"{path}/{name}" for name in below)

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[tuple[int, list[str], list[str]]]:
        """Its descriptor, files and directories. It has none of them if it cannot be listed."""
        self.directories.append(path)
        with contextlib.ExitStack() as stack:
            fd, entries = -1, []
            with contextlib.suppress(OSError):
                entries = list(os.scandir(fd := stack.enter_context(_HOST.directory(path))))
            below = {entry.name for entry in entries if entry.is_dir(follow_symlinks=False)}
            yield fd, [entry.name for entry in entries if entry.name not in below], sorted(below)

    def _judge(
        self, directory: int, name: str, path: str, judge: Callable[[bytes], Verdict]
    ) -> Verdict:
        found = os.lstat(name, dir_fd=directory)
        version, verdict = self._known.get(path, (None, Verdict()))
        if version != (now := (found.st_ino, found.st_ctime_ns)):
            if stat.S_ISLNK(found.st_mode):
                return Verdict(None, (os.readlink(name, dir_fd=directory),))
            if not stat.S_ISREG(found.st_mode):
                return Verdict()
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with closing(os.open(name, flags, dir_fd=directory)) as fd:
                whole = content.whole(fd, _LARGEST_FILE)
            verdict = Verdict("") if whole is None else judge(whole)
        self.known[path] = (now if is_settled(found.st_ctime_ns) else None, verdict)
        if verdict.cover is not None:
            self._room -= len(verdict.cover)
            if self._room < 0:
                self.known.pop(path)
            self.covers[path] = verdict.cover if self._room >= 0 else ""
        return verdict


def _of_config(config: bytes) -> Verdict:
    """The copy has what a private repository would have, and no comments."""
    if git_logins.is_plain_config(os.fsdecode(config)):
        return Verdict()
    from jail.errors import JailError
    from jail.features.git.storage import hosts_own, running, settings

    if (given := hosts_own.setup_for("/")).git is None:
        return Verdict("")
    try:
        parsed = running.parse_settings(given, config)
    except JailError:
        return Verdict("")
    includes = tuple(value for key, value in parsed if settings.is_include(key))
    shown = settings.in_place_of(parsed)
    if shown == parsed and not re.search(rb"[#;]", config):
        return Verdict(None, includes)
    return Verdict(settings.text(shown) or "\n", includes)


def _of_backup(config: bytes) -> Verdict:
    """Git does not read it, so one that cannot be parsed needs no warning."""
    verdict = _of_config(config)
    return Verdict("\n") if verdict.cover == "" else verdict


def _of_reflog(reflog: bytes) -> Verdict:
    """`git pull` records its arguments there. Of a long one, the copy has the latest entries."""
    if not git_logins.has_login(reflog):
        return Verdict()
    if len(reflog) > _LARGEST_REFLOG_COPY:
        reflog = reflog[-_LARGEST_REFLOG_COPY:].partition(b"\n")[2]
    return Verdict(git_logins.without_login(os.fsdecode(reflog)))


def _of_reftable(table: bytes) -> Verdict:
    from jail.features.git.storage import reftable

    try:
        copy = reftable.masked(table) if table.startswith(b"REFT") else None
    except ValueError:
        return Verdict("")
    return Verdict(os.fsdecode(copy) if copy else None)


_OF_REFLOGS = {"logs": _of_reflog, "reftable": _of_reftable}  # By the directory that has them.
