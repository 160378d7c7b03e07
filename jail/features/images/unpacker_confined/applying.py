"""Applying layers to one directory, as the OCI image specification describes.

The kernel resolves each parent with that directory for `/`, and no last component is followed.
So a link leads where it would in the running image, and never outside.
"""

import collections
import contextlib
import functools
import os
import shutil
import stat
import tarfile

from jail.errors import JailError
from jail.features.images.storage import layers, sizes
from jail.features.images.storage.layers import TAR_OPAQUE, TAR_WHITEOUT
from jail.features.images.unpacker_confined import attributes, streams
from jail.features.images.unpacker_confined.streams import Budget, Hashed
from jail.linux import mounts
from jail.linux.descriptors import closing

_ELF_MACHINES = {
    3: "386", 8: "mips", 20: "ppc", 21: "ppc64", 22: "s390x", 40: "arm", 62: "amd64",
    183: "arm64", 243: "riscv64", 258: "loong64",
}  # fmt: skip
_ZEROS = bytes(sizes.CHUNK)
_MAX_ACCOUNTS = 4 << 20


class Tree:
    """The files so far, for the making of one stored layer. Devices are left out."""

    def __init__(self, top: str, budget: Budget, highest_id: int) -> None:
        self._root, self._budget = os.open(top, os.O_DIRECTORY), budget
        self.attributes = attributes.Attributes(highest_id)
        self._from_this_layer: set[tuple[int, str]] = set()  # A directory's inode, and a name.
        self._directory_times: dict[int, tuple[tuple[str, ...], int]] = {}  # By inode.
        self._text_acls: dict[tuple[str, ...], tarfile.TarInfo] = {}
        self._copied: set[tuple[int, str]] = set()
        self._left_out: set[tuple[str, ...]] = set()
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
        self._give_text_acls()

    def finish(self) -> None:
        """Directories get their times last, since each change in one sets its time."""
        for inode, (path, time) in self._directory_times.items():
            with contextlib.suppress(OSError), self._directory(path) as fd:
                if os.fstat(fd).st_ino == inode:
                    os.utime(".", (time, time), dir_fd=fd)
        os.chdir("/")
        os.close(self._root)

    def _give_text_acls(self) -> None:
        """At the layer's end, since they may name users of its own /etc/passwd."""
        find_id = functools.cache(self._find_id)
        while self._text_acls:
            path, member = self._text_acls.popitem()
            with self._directory(path[:-1]) as parent:
                os.fchdir(parent)
                self.attributes.give_text_acls(path[-1], member, find_id)

    def _find_id(self, kind: str, name: str) -> int:
        file_name = "passwd" if kind == "user" else "group"
        with contextlib.suppress(OSError), self._directory(("etc",)) as etc:
            fd = os.open(file_name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=etc)
            with closing(fd):
                for line in os.fsdecode(os.read(fd, _MAX_ACCOUNTS)).splitlines():
                    match line.split(":"):
                        case [found, _, number, *_] if found == name and number.isdecimal():
                            return int(number)
        raise JailError(f"an ACL names the {kind} {name:.80}, whom its /etc/{file_name} lacks")

    def _keep_time(self, path: tuple[str, ...], directory: int) -> int:
        """Before a change in a directory that the layer may not list. Returns its inode."""
        found = os.fstat(directory)
        self._directory_times.setdefault(found.st_ino, (path, int(found.st_mtime)))
        return found.st_ino

    def _apply(self, path: tuple[str, ...], member: tarfile.TarInfo, stream: Hashed) -> None:
        name = path[-1]
        if any(part.startswith(TAR_WHITEOUT) for part in path[:-1]):
            return  # The bookkeeping of AUFS.
        if name.startswith(TAR_WHITEOUT):
            self._white_out(path)
            return
        self._make_parents(path[:-1])
        with self._directory(path[:-1]) as parent:
            self._from_this_layer.add((self._keep_time(path[:-1], parent), name))
            self._text_acls.pop(path, None)
            if member.islnk():
                self._link(parent, path, member)
            elif self._make(parent, path, member, stream):
                self._describe(parent, path, member)

    def _make(
        self, parent: int, path: tuple[str, ...], member: tarfile.TarInfo, stream: Hashed
    ) -> bool:
        name = path[-1]
        if member.isdir() and _is_directory(parent, name):
            return True
        _remove(parent, name)
        if member.isdir():
            os.mkdir(name, 0o700, dir_fd=parent)
        elif member.issym():
            os.symlink(member.linkname, name, dir_fd=parent)
        elif member.isreg():
            self._write(parent, path, member, stream)
        elif member.isfifo():
            os.mkfifo(name, 0o600, dir_fd=parent)
        else:
            self._left_out.add(path)
            return False
        return True

    def _describe(self, parent: int, path: tuple[str, ...], member: tarfile.TarInfo) -> None:
        os.fchdir(parent)
        self.attributes.give(name := path[-1], member)
        if attributes.has_text_acl(member):
            self._text_acls[path] = member
        time = int(min(max(member.mtime, 0), 2**33))
        if member.isdir():
            self._directory_times[os.lstat(name).st_ino] = path, time
        else:
            os.utime(name, (time, time), follow_symlinks=False)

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
            self._keep_time(path[:-1], parent)
            try:
                os.mkdir(path[-1], 0o700, dir_fd=parent)
            except FileExistsError:
                link = "/".join(path)
                raise JailError(
                    f"it has files below {link:.200}, a link that leads nowhere in the image"
                ) from None
            implied = tarfile.TarInfo("/".join(path))
            implied.type, implied.mode = tarfile.DIRTYPE, 0o755
            os.fchdir(parent)
            self.attributes.give(path[-1], implied)

    def _link(self, parent: int, path: tuple[str, ...], member: tarfile.TarInfo) -> None:
        name, target = path[-1], _components(member.linkname) or (".",)
        if target == path:
            return
        _remove(parent, name)
        try:
            with self._directory(target[:-1]) as fd:
                self._count_copy(fd, target[-1])
                os.link(target[-1], name, src_dir_fd=fd, dst_dir_fd=parent, follow_symlinks=False)
        except FileNotFoundError:
            if target not in self._left_out:
                raise JailError(
                    f"{member.name:.200} is a hard link to {member.linkname:.200}, "
                    "which is not in the image"
                ) from None

    def _count_copy(self, directory: int, name: str) -> None:
        """Overlayfs copies a lower layer's file in order to link to it."""
        key = os.fstat(directory).st_ino, name
        if key not in self._from_this_layer and key not in self._copied:
            self._copied.add(key)
            self._budget.spend(os.lstat(name, dir_fd=directory).st_size)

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
            self._keep_time(path[:-1], parent)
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
