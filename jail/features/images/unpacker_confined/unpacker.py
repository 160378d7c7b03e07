"""The process that reads a source. It runs confined: `confinement` starts it.

It writes lines of JSON, each with one key. The first is `config`. Each line that it then reads
gives a range of the source's layers. It applies those to /work/root, and writes `progress` any
number of times, then `done`. It may write `error` at any point.
"""

import contextlib
import json
import lzma
import os
import resource
import sys
import tarfile
import time
import zlib

import zstandard

from jail.errors import JailError
from jail.features.images.storage import config, platforms, sizes
from jail.features.images.unpacker_confined import applying, sources, streams
from jail.features.images.unpacker_confined.sources import Source
from jail.features.images.unpacker_confined.streams import Budget, Hashed
from jail.linux import landlock, privileges, rlimits, seccomp
from jail.linux.landlock_rights import PathRule, Right

_MEMORY, _CPU_SECONDS = 2 << 30, 3600
_BETWEEN_REPORTS = 0.1
_TEMPORARY = "/work/temporary/archive.tar"
_DAMAGE = (
    tarfile.TarError, zlib.error, lzma.LZMAError, zstandard.ZstdError,
    EOFError, OSError, ValueError, OverflowError, IndexError, RecursionError,
)  # fmt: skip


def main() -> None:
    request = json.loads(sys.stdin.readline())
    _confine(bytes.fromhex(request["filter"]))
    try:
        found = os.stat("/source")
        if [found.st_dev, found.st_ino] != request["identity"]:
            raise JailError("it was replaced while jail opened it")
        source = sources.read("/source", request["tag"], request["max_size"], _TEMPORARY)
        _say(config=source.facts)
        unpacking = None
        for line in sys.stdin:
            numbers = range(*json.loads(line))
            unpacking = unpacking or _Unpacking(source, numbers.start, request["max_size"])
            _say(done=unpacking.apply(numbers, request["highest_id"]))
    except JailError as error:
        _say(error=str(error))
    except MemoryError:
        _say(error=f"unpacking it takes more than {_MEMORY >> 30}G of memory, the limit")
    except _DAMAGE as error:
        is_ours = isinstance(error, OSError) and error.errno
        _say(error=str(error) if is_ours else f"it is damaged: {error}")


def _confine(program: bytes) -> None:
    os.setsid()
    privileges.bound_capabilities([])
    privileges.keep_capabilities(privileges.over_files())
    privileges.forbid_new_privileges()
    for kind, most in ((resource.RLIMIT_AS, _MEMORY), (resource.RLIMIT_CPU, _CPU_SECONDS)):
        with contextlib.suppress(ValueError):  # The caller's own limit is lower.
            resource.setrlimit(kind, (most, most))
    rlimits.raise_open_files()  # Each layer is kept open.
    if (ruleset := landlock.fit(landlock.abi())).abi:
        landlock.restrict_self(ruleset, [PathRule("/", Right.READ), PathRule("/work", Right.WRITE)])
    seccomp.load(program)


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


class _Progress:
    def __init__(self, total: int) -> None:
        self._total, self._done, self._due = total, 0, 0.0

    def advance(self, size: int) -> None:
        self._done += size
        if time.monotonic() >= self._due or (size and self._done == self._total):
            self._due = time.monotonic() + _BETWEEN_REPORTS
            _say(progress=[self._done, self._total])


class _Unpacking:
    """Of a source's layers from `first` on. The store has the others, and the source need not."""

    def __init__(self, source: Source, first: int, max_size: int | None) -> None:
        self._source, self._diff_ids = source, config.parse(source.facts).diff_ids
        if len(self._diff_ids) != len(source.blobs):
            raise JailError("its manifest and its configuration list different numbers of layers")
        total = sum(blob.size for blob in source.blobs[first:])
        sizes.check(total, sizes.largest_source(max_size))
        self._budget = Budget(sum(blob.size for blob in set(source.blobs)), max_size)
        self._progress = _Progress(total)

    def apply(self, numbers: range, highest_id: int) -> bool:
        """True if those layers name a user other than root."""
        tree = applying.Tree("/work/root", self._budget, highest_id)
        for number in numbers:
            self._apply_one(tree, number)
        tree.finish()
        if self._source.is_bare and tree.architectures:
            usual, count = tree.architectures.most_common(1)[0]
            if tree.architectures[platforms.ARCHITECTURE] < count:
                raise platforms.foreign(f"linux/{usual}")
        return tree.attributes.met_other_users

    def _apply_one(self, tree: applying.Tree, number: int) -> None:
        blob, is_bare = self._source.blobs[number], self._source.is_bare
        if blob.file is None:
            raise JailError(f"it lacks layer {number + 1} ({blob.digest or 'its file'})")
        head = streams.head_of(blob.file)
        stored = Hashed(blob.file, self._progress.advance)
        plain = Hashed(streams.decompressed(stored.as_file(), head), self._budget.spend)
        # Some builders leave out a layer's end, and its digest shows that nothing was lost.
        tree.apply(plain, may_lack_end=not is_bare)
        content = plain.digest()
        if blob.digest:
            sources.verify(f"layer {number + 1}", blob.digest, stored.digest())
        if not is_bare:
            sources.verify(f"the content of layer {number + 1}", self._diff_ids[number], content)
