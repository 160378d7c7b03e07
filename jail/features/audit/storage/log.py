"""Appending to the log: JSON Lines in a hash chain, shared by many processes.

`head` is the lock, and remembers where the chain ends, so that a log cut short is noticed. It also
holds the counters behind the alerts on rates.
"""

import _thread
import errno
import fcntl
import functools
import io
import os
import struct
import time
import weakref
import zlib
from _json import encode_basestring_ascii
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

from jail.features.audit.storage import lock
from jail.linux.locks import try_acquire
from jail.linux.opener import Opener

T = TypeVar("T")

VERSION = 1
CURRENT = "audit.jsonl"
SEGMENT_BYTES, SEGMENTS = 32 << 20, 16
MAX_RECORD = 1 << 18
HASH_SUFFIX = len(',"hash":""}\n') + 64
WINDOW = 60

_HEAD = struct.Struct("<QQQ64s")
_COUNTER = struct.Struct("<QII")  # The window's start, the key's CRC, the count.
_COUNTERS, _COUNTERS_AT = 240, 256
# json.dumps builds an encoder at each call, which would be a third of the cost of a record.
# With these, an ordinary command does not even import json.
_ENCODERS: dict[type, Callable[[Any], str]] = {
    str: encode_basestring_ascii,
    int: repr,
    float: repr,
    type(None): lambda _: "null",
}


class Head(NamedTuple):
    first: int  # The oldest record that rotation has kept.
    last: int
    size: int  # Of the current file.
    digest: bytes

    @classmethod
    def read(cls, fd: int) -> "Head":
        data = os.pread(fd, _HEAD.size, 0)
        return cls(*_HEAD.unpack(data)) if len(data) == _HEAD.size else cls(1, 0, 0, b"0" * 64)


def directory(state_dir: str) -> str:
    return f"{state_dir}/audit"


def rotated(folder: str) -> list[str]:
    """Oldest first. Each is named for its last record."""
    return sorted(n for n in os.listdir(folder) if n.startswith("audit-") and n.endswith(".jsonl"))


def digest_of(line: bytes) -> bytes:
    return sha256(line[:-HASH_SUFFIX]).hexdigest().encode()


def _dumps(value: object) -> str:
    import json

    return json.dumps(value)


def fields(**values: Any) -> str:
    """Part of a record, encoded. What many records share is encoded once."""
    return ",".join([f'"{key}":{_ENCODERS.get(type(v), _dumps)(v)}' for key, v in values.items()])


@functools.lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


class _Files:
    """Opened by each process for itself: a lock on a shared descriptor would exclude nobody."""

    def __init__(self, state_dir: str) -> None:
        self.opener, self._gave_up_at = Opener(), 0.0
        # Threads share the descriptor, so they take turns here. An RLock knows its owner.
        self._turn: Any = _thread.RLock()  # type: ignore[attr-defined, unused-ignore]
        os.makedirs(state_dir, 0o700, exist_ok=True)
        os.makedirs(folder := directory(state_dir), 0o700, exist_ok=True)
        # No Python code runs between the open and FileIO owning it, so an interrupt leaks nothing.
        opener = functools.partial(os.open, mode=0o600)
        files = list[io.FileIO]()
        weakref.finalize(self, _close_all, files).atexit = False
        for name in ("head", CURRENT):
            files.append(io.FileIO(f"{folder}/{name}", "a+", opener=opener))
        fcntl.fcntl(files[0], fcntl.F_SETFL, 0)  # `head` is written in place, so no O_APPEND.
        self.head, self.log = (file.fileno() for file in files)
        self.inode = os.fstat(self.log).st_ino

    def locked(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._turn._is_owned():  # A signal handler or finalizer has interrupted a record.
            raise OSError(errno.EDEADLK, os.strerror(errno.EDEADLK))
        try:
            try:
                self._acquire()
                return work(self, *arguments)
            finally:
                self._release()
        finally:
            self._release()  # Again, in case KeyboardInterrupt cut the first one short.

    def _acquire(self) -> None:
        began = time.monotonic()
        self._turn.acquire()
        if try_acquire(self.head, fcntl.LOCK_EX):
            return
        if began < self._gave_up_at:  # The thread ahead of us has done the waiting.
            raise lock.timeout(self.head)
        try:
            lock.acquire(self.head, fcntl.LOCK_EX)
        except lock.LockTimeout:
            self._gave_up_at = time.monotonic()
            raise

    def _release(self) -> None:
        if self._turn._is_owned():
            try:
                fcntl.flock(self.head, fcntl.LOCK_UN)
            except OSError:  # Our other threads must still get their turn, and their own error.
                self._turn.release()
                raise
            self._turn.release()


def _close_all(files: list[io.FileIO]) -> None:
    for file in files:
        file.close()


class Log:
    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._folder = state_dir, directory(state_dir)
        self._path = f"{self._folder}/{CURRENT}"
        self._files = _Files(state_dir)

    def append(self, *bodies: str) -> bytes:
        """Each body is the result of `fields`. Returns the lines, or raises OSError."""
        while True:
            if self._files.opener.is_this_process:
                written = self._files.locked(self._append, bodies)
                if written is not None:
                    return written
            self._files = _Files(self._state_dir)

    def _append(self, files: _Files, bodies: tuple[str, ...]) -> bytes | None:
        """None if the file was rotated or removed, and must be opened again."""
        try:
            found = os.stat(self._path)
        except FileNotFoundError:
            return None
        if found.st_ino != files.inode:
            return None
        head, data = Head.read(files.head), b""
        if found.st_size != head.size:
            head, data = _recovered(files.log, head, found.st_size)
        if found.st_size >= SEGMENT_BYTES:
            self._rotate(files, head)
            return None
        seconds, nanos = divmod(time.time_ns(), 10**9)
        now, (first, last, _, digest) = f"{_second(seconds)}.{nanos // 1000:06}Z", head
        for body in bodies:
            last += 1
            line = f'{{"version":{VERSION},"seq":{last},"time":"{now}",{body},"prev":"'.encode()
            line += digest + b'"'
            digest = sha256(line).hexdigest().encode()
            data += b'%s,"hash":"%s"}\n' % (line, digest)
        if (written := os.write(files.log, data)) < len(data):
            os.ftruncate(files.log, found.st_size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self._path)
        os.pwrite(files.head, _HEAD.pack(first, last, found.st_size + written, digest), 0)
        return data

    def _rotate(self, files: _Files, head: Head) -> None:
        # A stale `head` is noticed by its size, which the new file must not match by chance.
        head = head._replace(size=0)
        os.pwrite(files.head, _HEAD.pack(*head), 0)
        os.rename(self._path, f"{self._folder}/audit-{head.last:012}.jsonl")
        for name in rotated(self._folder)[: 1 - SEGMENTS]:
            head = head._replace(first=int(name[6:-6]) + 1)
            os.pwrite(files.head, _HEAD.pack(*head), 0)
            os.unlink(f"{self._folder}/{name}")

    def count(self, key: str) -> int:
        """Note an event, and return how many of its kind all processes have had in this window."""
        return self._files.locked(_count, zlib.crc32(key.encode(errors="replace")))


def _count(files: _Files, key: int) -> int:
    """With every counter in use, the one that has counted least gives way."""
    now, size = int(time.time()), _COUNTERS * _COUNTER.size
    stored = _COUNTER.iter_unpack(os.pread(files.head, size, _COUNTERS_AT).ljust(size, b"\0"))
    table = [row if 0 <= now - row[0] < WINDOW else (now, 0, 0) for row in stored]
    slot = min(range(_COUNTERS), key=lambda slot: (table[slot][1] != key, table[slot][2]))
    began, _, count = table[slot] if table[slot][1] == key else (now, key, 0)
    os.pwrite(files.head, _COUNTER.pack(began, key, count + 1), _COUNTERS_AT + slot * _COUNTER.size)
    return int(count + 1)


def _recovered(fd: int, head: Head, size: int) -> tuple[Head, bytes]:
    """The chain's real end after a writer died or the file was cut, and a torn line's newline."""
    import json

    tail = os.pread(fd, 2 * MAX_RECORD, max(0, size - 2 * MAX_RECORD))
    for line in reversed(tail.split(b"\n")):
        if line[-66:-2] == digest_of(line + b"\n"):
            if (last := json.loads(line)["seq"]) > head.last:
                head = head._replace(last=last, digest=line[-66:-2])
            break
    is_torn = tail and not tail.endswith(b"\n")
    return head, b"\n" if is_torn else b""


@functools.lru_cache(maxsize=2)
def shared(state_dir: str) -> Log:
    return Log(state_dir)
