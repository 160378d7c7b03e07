"""The host's version from which each staged file began: the third side of a merge.

overlayfs does not say which version it copied. But if the host has not touched a file since the
jail last had a fresh view, the one that it has is that version. So each is noted soon after it
has come into the stage.
"""

import contextlib
import hashlib
import os
import stat
from collections.abc import Collection, Iterator

from jail.features.stage.storage.store import Stored
from jail.linux import atomic
from jail.linux.tree import Tree, version_of

MOST_BYTES = 4 << 20  # A larger file is not merged.
_FILE = "bases.json"
_UNKNOWN: list[int] = []


class Bases:
    def __init__(self, stage: Stored) -> None:
        self._stage, self._host = stage, Tree(stage.workspace)
        self._began: int = stage.facts["began_ns"]
        self.masked: Collection[str] = ()  # The jail has these as they were when it began.
        # By path: the file's version and ctime; _UNKNOWN; or None if the host had no file there.
        self._known: dict[str, list[int] | None] = stage.read(_FILE) or {}

    def note(self, fresh_ns: int, *, was_killed: bool = False) -> None:
        """The jail's view was last fresh at `fresh_ns`."""
        staged = Tree(os.path.realpath(self._stage.upper))
        new = [(path, parent) for path, parent in self._files_in(staged) if path not in self._known]
        for path, parent in new:
            if (found := self._host.stat(path)) is None:
                may_have_gone = was_killed and parent.st_ctime_ns > fresh_ns
                self._known[path] = _UNKNOWN if may_have_gone else None
                continue
            content = self._host.read(path, MOST_BYTES) if staged.kind(path) == "file" else None
            after = self._host.stat(path)
            is_exact = after and after.st_ctime_ns == found.st_ctime_ns <= fresh_ns
            is_exact = is_exact and (path not in self.masked or found.st_ctime_ns <= self._began)
            self._known[path] = _mark(found) if is_exact else _UNKNOWN
            if is_exact and content is not None and b"\0" not in content:
                atomic.write(self._file(path), content)
        if new:
            self._stage.write(_FILE, self._known)

    def _files_in(self, staged: Tree) -> Iterator[tuple[str, os.stat_result]]:
        """Those in directories that the host has too, each with that directory."""
        pending = [""]
        for directory in pending:
            with contextlib.suppress(OSError):
                parent = self._host.stat(directory)
                if parent and stat.S_ISDIR(parent.st_mode):
                    with staged.directory(directory) as fd, os.scandir(fd) as entries:
                        kinds = {e.name: e.is_dir(follow_symlinks=False) for e in entries}
                    paths = {os.path.join(directory, name): kinds[name] for name in kinds}
                    pending += (path for path in paths if paths[path])
                    yield from ((path, parent) for path in paths if not paths[path])

    def _file(self, path: str) -> str:
        return f"{self._stage.directory}/bases/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def keep_only(self, paths: Collection[str]) -> None:
        """The host has changed these, so what it has now must not be noted as their base."""
        self._known = dict.fromkeys(paths, _UNKNOWN) | self._known
        for path in self._known.keys() - paths:
            del self._known[path]
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._file(path))
        self._stage.write(_FILE, self._known)

    def host_had(self, path: str) -> bool:
        return self._known.get(path) is not None

    def is_current(self, path: str, found: os.stat_result) -> bool:
        """Whether the host still has the version from which the staged file began."""
        return self._known.get(path) == _mark(found)

    def of(self, path: str) -> tuple[bytes, int] | None:
        """The content and mode of a text file."""
        if mark := self._known.get(path):
            with contextlib.suppress(FileNotFoundError), open(self._file(path), "rb") as file:
                return file.read(), stat.S_IMODE(mark[0])
        return None


def _mark(found: os.stat_result) -> list[int]:
    return [*version_of(found), found.st_ctime_ns]
