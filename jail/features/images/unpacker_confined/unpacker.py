"""The process that reads a source. It runs confined: `confinement` starts it.

It writes lines of JSON, each with one key: `config`, then `progress` any number of times, then
`done`; or `error` at any point. After `config` it goes on only if it reads a line.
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
from jail.features.images.storage import config, sizes
from jail.features.images.unpacker_confined import flattening, sources, streams
from jail.features.images.unpacker_confined.sources import Source
from jail.features.images.unpacker_confined.streams import Budget, Hashed
from jail.linux import landlock, rlimits, seccomp
from jail.linux.landlock_rights import PathRule, Right

_MEMORY, _CPU_SECONDS = 2 << 30, 3600
_BETWEEN_REPORTS = 0.1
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
        source = sources.read("/source", request["tag"], request["max_size"], "/work/archive.tar")
        _say(config=source.facts)
        if sys.stdin.readline():
            _unpack(source, request["max_size"])
            _say(done=True)
    except JailError as error:
        _say(error=str(error))
    except MemoryError:
        _say(error=f"unpacking it takes more than {_MEMORY >> 30}G of memory, the limit")
    except _DAMAGE as error:
        is_ours = isinstance(error, OSError) and error.errno
        _say(error=str(error) if is_ours else f"it is damaged: {error}")


def _confine(program: bytes) -> None:
    os.umask(0)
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


def _unpack(source: Source, max_size: int | None) -> None:
    diff_ids = config.parse(source.facts).diff_ids
    if len(diff_ids) != len(source.blobs):
        raise JailError("its manifest and its configuration list different numbers of layers")
    stored_size = sum(blob.size for blob in set(source.blobs))
    total = sum(blob.size for blob in source.blobs)
    sizes.check(total, sizes.largest_source(max_size))
    budget, progress = Budget(stored_size, max_size), _Progress(total)
    os.mkdir("/work/files", 0o755)
    tree = flattening.Tree("/work/files", budget)
    for number, (blob, diff_id) in enumerate(zip(source.blobs, diff_ids, strict=True), 1):
        head = streams.head_of(blob.file)
        stored = Hashed(blob.file, progress.advance)
        plain = Hashed(streams.decompressed(stored.as_file(), head), budget.spend)
        # Some builders leave out a layer's end, and its digest shows that nothing was lost.
        tree.apply(plain, may_lack_end=not source.is_bare)
        unpacked_digest = plain.digest()
        if blob.digest:
            sources.verify(f"layer {number}", blob.digest, stored.digest())
        if not source.is_bare:
            sources.verify(f"the content of layer {number}", diff_id, unpacked_digest)
    tree.finish()
    if source.is_bare and tree.architectures:
        usual, count = tree.architectures.most_common(1)[0]
        if tree.architectures[config.ARCHITECTURE] < count:
            raise config.foreign(f"linux/{usual}")
