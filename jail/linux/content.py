"""Reading files at the cost of the data in them. Holes and hard links cost a jail nothing."""

import errno
import hashlib
import os
from collections.abc import Iterator

_BLOCK, CHUNK = 4096, 1 << 20
_ZEROS = bytes(_BLOCK)


def chunks(fd: int, length: int = CHUNK) -> Iterator[tuple[int, bytes]]:
    """The file's data with its offsets. Holes are passed over, and each run starts on a block."""
    size, at = os.fstat(fd).st_size, 0
    while at < size:
        try:
            start = os.lseek(fd, at, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end += -end % _BLOCK
        for offset in range(start - start % _BLOCK, end, length):
            yield offset, os.pread(fd, min(end - offset, length), offset)
        at = max(end, at + _BLOCK)


def is_sparse(fd: int) -> bool:
    size = os.fstat(fd).st_size
    first_hole = os.lseek(fd, 0, os.SEEK_HOLE) if size else 0
    os.lseek(fd, 0, os.SEEK_SET)
    return first_hole < size


def whole(fd: int, limit: int) -> bytes | None:
    """None if the file is longer than `limit`, or has a hole."""
    size = os.fstat(fd).st_size
    if size > limit or is_sparse(fd):
        return None
    return os.pread(fd, size, 0)


def copy(source: int, target: int) -> None:
    """Holes stay holes."""
    for offset, data in chunks(source):
        written = 0
        while written < len(data):
            written += os.pwrite(target, data[written:], offset + written)
    os.ftruncate(target, os.fstat(source).st_size)


class Digests:
    """Reads each file once, however many names it has."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], bytes] = {}

    def same(self, one: int, other: int) -> bool:
        """For two files of one size."""
        start = os.pread(one, _BLOCK, 0)
        if start != os.pread(other, _BLOCK, 0):
            return False
        return len(start) < _BLOCK or self.of(one) == self.of(other)

    def of(self, fd: int) -> bytes:
        """A hole and written zeros give the same digest."""
        found = os.fstat(fd)
        key = (found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns)
        if key not in self._known:
            digest = hashlib.sha256(found.st_size.to_bytes(8))
            for offset, data in chunks(fd):
                for at in range(0, len(data), _BLOCK):
                    block = data[at : at + _BLOCK]
                    if not _ZEROS.startswith(block):
                        digest.update((offset + at).to_bytes(8) + block)
            self._known[key] = digest.digest()
        return self._known[key]
