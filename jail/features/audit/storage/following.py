"""Reading the log as it grows, across rotation.

A follower never takes the log's lock: it runs for hours in a terminal, where Ctrl-Z at the wrong
moment would hold up every jail.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import BinaryIO

from jail.features.audit.storage import log, reading
from jail.features.audit.storage.reading import Filter, Record


class Follower:
    def __init__(self, state_dir: str, wanted: Filter) -> None:
        self._folder, self._wanted = log.directory(state_dir), wanted
        self._finished: set[str] = set()  # Rotated files, which never grow again.
        self._current: BinaryIO | None = None  # Positioned after the last whole line that was read.

    def new_records(self) -> Iterator[Record]:
        """Those written since the last call, oldest first. The caller filters them."""
        with contextlib.ExitStack() as opened:
            # Opened before the listing, so that a rotation in between cannot hide a file.
            current = self._open(log.CURRENT, opened)
            names = log.rotated(self._folder) if os.path.isdir(self._folder) else []
            unread = (self._open(name, opened) for name in names if name not in self._finished)
            files = list(filter(None, unread))
            if current and any(_is_same(current, file) for file in files):
                current = None
            if current:
                files.append(current)
            if previous := self._current:
                opened.enter_context(previous)
                if same := next((file for file in files if _is_same(previous, file)), None):
                    same.seek(min(previous.tell(), os.fstat(same.fileno()).st_size))
                else:
                    files.insert(0, previous)  # It has been deleted, but we can still finish it.
            elif not self._finished:  # Only the log's start is skipped: a gap would mean a loss.
                files = list(itertools.dropwhile(self._wanted.skips, files))
            for file in files:
                yield from _whole_records(file)
            self._finished, self._current = set(names), None
            if current:
                self._current = os.fdopen(os.dup(current.fileno()), "rb")
                self._current.seek(current.tell())

    def _open(self, name: str, opened: contextlib.ExitStack) -> BinaryIO | None:
        try:
            return opened.enter_context(open(f"{self._folder}/{name}", "rb"))
        except FileNotFoundError:
            return None

    def close(self) -> None:
        if self._current:
            self._current.close()


def _is_same(one: BinaryIO, other: BinaryIO) -> bool:
    return os.path.sameopenfile(one.fileno(), other.fileno())


def _whole_records(file: BinaryIO) -> Iterator[Record]:
    while raw := file.readline(log.MAX_RECORD):
        if not raw.endswith(b"\n") and len(raw) < log.MAX_RECORD:  # It is still being written.
            file.seek(-len(raw), os.SEEK_CUR)
            return
        if record := reading.parsed(raw):
            yield record
