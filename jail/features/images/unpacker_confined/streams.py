"""Reading a hostile tar: decompressed, hashed, and within the limits."""

import bz2
import gzip
import hashlib
import io
import lzma
import tarfile
from collections.abc import Callable, Iterator
from typing import IO, Any, Self, cast

import zstandard

from jail.errors import JailError
from jail.features.images.storage import sizes
from jail.features.images.storage.sizes import ADVICE, CHUNK, MOST

BYTES_PER_ENTRY = 16 << 10
_LEAST, _RATIO = 1 << 30, 100
_MAX_HEADER = 64 << 10
_LONG_HEADERS = (b"x", b"X", b"g", b"L", b"K")  # tarfile reads these into memory whole.
_AtEndMark = tarfile.EOFHeaderError  # type: ignore[attr-defined]
_AtEndOfFile = tarfile.EmptyHeaderError  # type: ignore[attr-defined]


class Budget:
    """What one import may unpack, in all of its layers. Holes and overwritten files count."""

    def __init__(self, source_size: int, max_size: int | None) -> None:
        self._max_size = max_size or min(max(_LEAST, _RATIO * source_size), MOST)
        self._max_entries = max(self._max_size, _LEAST) // BYTES_PER_ENTRY
        self.size = self.entries = 0

    def expect(self, size: int) -> None:
        sizes.check(self.size + size, self._max_size)

    def spend(self, size: int) -> None:
        self.expect(size)
        self.size += size

    def count_entry(self) -> None:
        self.entries += 1
        if self.entries > self._max_entries:
            raise JailError(
                f"it has more than {self._max_entries} entries, the limit for this source{ADVICE}"
            )


class Hashed(io.RawIOBase):
    """A file that hashes what is read from it, and tells `on_read` how much. It only goes on."""

    def __init__(self, file: IO[bytes], on_read: Callable[[int], object]) -> None:
        self._file, self._on_read = file, on_read
        self._hash, self._position = hashlib.sha256(), 0

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= CHUNK:
            raise tarfile.ReadError("a header gives an impossible size")
        data = self._file.read(size)
        self._hash.update(data)
        self._position += len(data)
        self._on_read(len(data))
        return data

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset < self._position:
            raise tarfile.ReadError("a header points backwards")
        while self._position < offset and self.read(min(CHUNK, offset - self._position)):
            pass
        self._position = offset
        return offset

    def digest(self) -> str:
        """Of the whole file, so it reads the rest."""
        while self.read(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"

    def as_file(self) -> IO[bytes]:
        return cast(IO[bytes], self)


def decompressed(file: IO[bytes], head: bytes) -> IO[bytes]:
    """`head` is how the file starts. If it is not compressed, this is `file` itself."""
    opened: Any = file
    if head.startswith(b"\x1f\x8b"):
        opened = gzip.GzipFile(fileobj=file, mode="rb")
    elif head.startswith(b"\xfd7zXZ\0"):
        opened = lzma.LZMAFile(file)  # noqa: SIM115
    elif head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        opened = bz2.BZ2File(file)
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        reader: Any = zstandard.ZstdDecompressor().stream_reader(
            file, read_across_frames=True, closefd=False
        )
        opened = io.BufferedReader(reader)
    return cast(IO[bytes], opened)


def head_of(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(10)
    file.seek(0)
    return head


def open_tar(file: IO[bytes], *, may_lack_end: bool = False) -> tarfile.TarFile:
    """Left to itself, tarfile takes a damaged or missing header for the end of the archive."""

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if isinstance(error, _AtEndMark):
                    raise
                if isinstance(error, _AtEndOfFile) and may_lack_end:
                    raise _AtEndMark from None
                raise JailError(f"it is not a tar archive, or is cut short ({error})") from None

        def _proc_member(self, archive: tarfile.TarFile) -> Any:
            """tarfile's hook for subclasses, called before it reads what follows a header."""
            if self.type in _LONG_HEADERS and not 0 <= self.size <= _MAX_HEADER:
                raise JailError(f"a header is larger than {_MAX_HEADER >> 10}K, the limit")
            return super()._proc_member(archive)  # type: ignore[misc]

    return tarfile.TarFile(fileobj=file, tarinfo=Header, encoding="utf-8")


def members(archive: tarfile.TarFile, budget: Budget) -> Iterator[tarfile.TarInfo]:
    """Each in turn, keeping none."""
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        budget.count_entry()
        if member.size < 0 or archive.offset <= member.offset:
            raise tarfile.ReadError("a header points backwards")
        if len(archive.pax_headers) > 100:  # tarfile copies them for every later member.
            raise JailError("it has more than 100 global headers, the limit")
        budget.expect(member.size)
        yield member
        archive.fileobj.seek(archive.offset)
