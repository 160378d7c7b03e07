"""Applying layers to one directory, as the OCI image specification describes.

The kernel resolves each parent with that directory for `/`, and no last component is followed.
So a link leads where it would in the running image, and never outside.
"""

import collections
import contextlib
import os
import shutil
import stat
import tarfile

from jail.errors import JailError
from jail.features.images.storage import layers, sizes
from jail.features.images.storage.layers import TAR_OPAQUE, TAR_WHITEOUT
from jail.features.images.unpacker_confined import streams
from jail.features.images.unpacker_confined.streams import Budget, Hashed
from jail.linux import mounts
from jail.linux.descriptors import closing

_ELF_MACHINES = {
    3: "386", 8: "mips", 20: "ppc", 21: "ppc64", 22: "s390x", 40: "arm", 62: "amd64",
    183: "arm64", 243: "riscv64", 258: "loong64",
}  # fmt: skip
_ZEROS = bytes(sizes.CHUNK)


class Tree:
    """The files so far. Owners, extended attributes, devices and FIFOs are left out."""

    def __init__(self, top: str, budget: Budget) -> None:
        self._root, self._budget = os.open(top, os.O_DIRECTORY), budget
        self._from_this_layer: set[tuple[int, str]] = set()  # A directory's inode, and a name.
        self._directory_times: dict[tuple[str, ...], int] = {}
        self.left_out: set[tuple[str, ...]] = set()
        self.architectures = collections.Counter[str]()  # Of the programs in / and each bin.

    def apply(self, stream: Hashed, *, may_lack_end: bool) -> None:
        self._from_this_layer.clear()
        archive = streams.open_tar(stream.as_file(), may_lack_end=may_lack_end)
        for member in streams.members(archive, self._budget):
            try:
                if path := _components(member.name):
                    self._apply(path, member, stream)
            except OSError as error:
                if error.errno is None:  # A decompressor's.
                    raise
                raise JailError(f"{member.name:.200}: {os.strerror(error.errno)}") from None

    def finish(self) -> None:
        """Directories get their times last, since each change in one sets its time."""
        for path, time in self._directory_times.items():
            with contextlib.suppress(OSError), self._directory(path[:-1]) as parent:
                if _is_directory(parent, path[-1]):
                    os.utime(path[-1], (time, time), dir_fd=parent, follow_symlinks=False)

    def _apply(self, path: tuple[str, ...], member: tarfile.TarInfo, stream: Hashed) -> None:
        name = path[-1]
        if any(part.startswith(TAR_WHITEOUT) for part in path[:-1]):
            return  # The bookkeeping of AUFS.
        if name.startswith(TAR_WHITEOUT):
            self._white_out(path)
            return
        self._make_parents(path[:-1])
        with self._directory(path[:-1]) as parent:
            self._from_this_layer.add((os.fstat(parent).st_ino, name))
            time = int(min(max(member.mtime, 0), 2**33))
            if member.isdir():
                if not _is_directory(parent, name):
                    _remove(parent, name)
                    os.mkdir(name, dir_fd=parent)
                os.chmod(name, layers.stored_mode(member.mode & 0o7777, True), dir_fd=parent)
                self._directory_times[path] = time
            elif member.islnk():
                self._link(parent, path, member)
            elif member.issym():
                _remove(parent, name)
                os.symlink(member.linkname, name, dir_fd=parent)
                os.utime(name, (time, time), dir_fd=parent, follow_symlinks=False)
            elif member.isreg():
                _remove(parent, name)
                self._write(parent, path, member, stream)
                os.utime(name, (time, time), dir_fd=parent, follow_symlinks=False)
            else:
                _remove(parent, name)
                self.left_out.add(path)

    def _directory(self, path: tuple[str, ...]) -> contextlib.AbstractContextManager[int]:
        name = os.fsencode("/" + "/".join(path))
        while True:
            # The kernel says "again" if anything on the machine was renamed or mounted meanwhile.
            with contextlib.suppress(BlockingIOError):
                return closing(mounts.open_directory_in(self._root, name))

    def _make_parents(self, path: tuple[str, ...]) -> None:
        with contextlib.suppress(FileNotFoundError), self._directory(path):
            return
        self._make_parents(path[:-1])
        self._budget.count_entry()
        with self._directory(path[:-1]) as parent:
            try:
                os.mkdir(path[-1], 0o755, dir_fd=parent)
            except FileExistsError:
                link = "/".join(path)
                raise JailError(
                    f"it has files below {link:.200}, a link that leads nowhere in the image"
                ) from None

    def _link(self, parent: int, path: tuple[str, ...], member: tarfile.TarInfo) -> None:
        name, target = path[-1], _components(member.linkname) or (".",)
        if target == path:
            return
        _remove(parent, name)
        try:
            with self._directory(target[:-1]) as fd:
                os.link(target[-1], name, src_dir_fd=fd, dst_dir_fd=parent, follow_symlinks=False)
        except FileNotFoundError:
            if target not in self.left_out:
                raise JailError(
                    f"{member.name:.200} is a hard link to {member.linkname:.200}, "
                    "which is not in the image"
                ) from None

    def _write(
        self, parent: int, path: tuple[str, ...], member: tarfile.TarInfo, stream: Hashed
    ) -> None:
        pieces: list[tuple[int, int]] = [(0, member.size)]
        if member.sparse is not None:
            pieces = member.sparse  # type: ignore[assignment]
            if not all(0 <= start <= start + size <= member.size for start, size in pieces):
                raise tarfile.ReadError("a sparse file's map does not fit its size")
            self._budget.spend(max(member.size - sum(size for _, size in pieces), 0))
        fd = os.open(path[-1], os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        with open(fd, "r+b") as file:
            for start, size in pieces:
                file.seek(start)
                for done in range(0, size, sizes.CHUNK):
                    wanted = min(sizes.CHUNK, size - done)
                    if len(data := stream.read(wanted)) < wanted:
                        raise tarfile.ReadError(f"{member.name:.200} is cut short")
                    if data == _ZEROS:
                        file.seek(wanted, os.SEEK_CUR)
                    else:
                        file.write(data)
            file.truncate(member.size)
            os.fchmod(fd, layers.stored_mode(member.mode & 0o7777, False))
            if member.mode & 0o111 and path[-2:-1] in ((), ("bin",), ("sbin",)):
                self._note_architecture(os.pread(fd, 20, 0))

    def _note_architecture(self, head: bytes) -> None:
        if head.startswith(b"\x7fELF"):
            machine = int.from_bytes(head[18:], "big" if head[5:6] == b"\2" else "little")
            self.architectures[_ELF_MACHINES.get(machine, f"ELF machine {machine}")] += 1

    def _white_out(self, path: tuple[str, ...]) -> None:
        name = path[-1].removeprefix(TAR_WHITEOUT)
        if name in ("", ".", ".."):
            raise JailError(f"the whiteout {'/'.join(path):.200} names no file")
        missing = (FileNotFoundError, NotADirectoryError)
        with contextlib.suppress(*missing), self._directory(path[:-1]) as parent:
            if path[-1] == TAR_OPAQUE:
                self._remove_lower_within(parent, ".")
            else:
                self._remove_lower(parent, name)

    def _remove_lower(self, parent: int, name: str) -> bool:
        """A whiteout spares what its own layer brought, wherever it stands. True if some stays."""
        stays = (os.fstat(parent).st_ino, name) in self._from_this_layer
        if _is_directory(parent, name) and self._remove_lower_within(parent, name):
            stays = True
        if stays:
            self._budget.count_entry()  # Or repeated whiteouts could walk one tree without end.
        else:
            _remove(parent, name)
        return stays

    def _remove_lower_within(self, parent: int, name: str) -> bool:
        with layers.entered(name, parent) as fd:
            staying = [child for child in os.listdir(fd) if self._remove_lower(fd, child)]
        return bool(staying)


def _components(name: str) -> tuple[str, ...]:
    path = tuple(part for part in name.split("/") if part not in ("", "."))
    if ".." in path:
        raise JailError(f"the path {name:.200} has `..` in it")
    if len(path) > layers.MAX_DEPTH:
        raise JailError(f"{name:.60}... is more than {layers.MAX_DEPTH} deep, the limit")
    return path


def _is_directory(parent: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return False


def _remove(parent: int, name: str) -> None:
    try:
        os.unlink(name, dir_fd=parent)
    except FileNotFoundError:
        return
    except IsADirectoryError:
        shutil.rmtree(name, dir_fd=parent)
