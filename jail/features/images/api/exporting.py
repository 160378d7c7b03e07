"""Writing an image in the OCI format, each stored layer as one layer."""

import contextlib
import gzip
import hashlib
import json
import os
import shutil
import stat
import tarfile
import time
from collections.abc import Callable
from typing import IO, Any, cast

from jail.errors import JailError
from jail.features.images.storage import changes, config, layers, store
from jail.features.images.storage.layers import TAR_OPAQUE, TAR_WHITEOUT
from jail.linux import mounts
from jail.linux.descriptors import closing
from jail.terminal import output

_TYPE = "application/vnd.oci.image"
_MAX_HOLES = 16 << 30


def export(state_dir: str, name: str, destination: str, progress: Callable[[int], object]) -> None:
    """Make a layout, or an archive of one if `destination` ends in .tar. Its tag is `latest`."""
    is_archive = destination.endswith(".tar")
    if is_archive:
        target = output.check(destination)[0].path
    else:
        target = os.path.dirname(output.check(f"{destination}/index.json")[0].path)
    if os.path.lexists(target) and (is_archive or not os.path.isdir(target) or os.listdir(target)):
        raise JailError(f"{destination} exists; remove it, or name another place")
    directory, last = os.path.split(target)
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(closing(mounts.open_path(directory)))
        image = stack.enter_context(changes.Hold(state_dir, store.find(state_dir, name))).image
        work = stack.enter_context(changes.work_directory(state_dir))
        _write_layout(image, work, progress)
        # Under another name until it is whole.
        partial = f".{last:.100}.{os.urandom(4).hex()}"
        if is_archive:
            stack.callback(_unlink, partial, parent)
            with _create(partial, parent) as file, tarfile.open(fileobj=file, mode="w") as archive:
                for entry in sorted(os.listdir(work)):
                    archive.add(f"{work}/{entry}", entry, filter=_owned_by_root)
        else:
            stack.callback(shutil.rmtree, partial, ignore_errors=True, dir_fd=parent)
            _copy(work, partial, parent)
        os.rename(partial, last, src_dir_fd=parent, dst_dir_fd=parent)


def _unlink(name: str, parent: int) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(name, dir_fd=parent)


def _create(name: str, parent: int) -> IO[bytes]:
    return open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=parent), "wb")


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _copy(source: str, name: str, parent: int) -> None:
    """By descriptor, since a running jail may be able to write the destination."""
    if not os.path.isdir(source):
        with open(source, "rb") as original, _create(name, parent) as copy:
            shutil.copyfileobj(original, copy)
        return
    os.mkdir(name, dir_fd=parent)
    with layers.entered(name, parent) as fd:
        for child in os.listdir(source):
            _copy(f"{source}/{child}", child, fd)


def _write_layout(image: store.Image, top: str, progress: Callable[[int], object]) -> None:
    os.makedirs(blobs := f"{top}/blobs/sha256")

    def keep(kind: str) -> dict[str, Any]:
        """Give the file `new` its place among the blobs, and describe it."""
        with open(f"{top}/new", "rb") as file:
            digest, size = hashlib.file_digest(file, "sha256").hexdigest(), file.tell()
        os.rename(f"{top}/new", f"{blobs}/{digest}")
        return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": size}

    def write(name: str, value: object) -> None:
        with open(f"{top}/{name}", "w") as file:
            json.dump(value, file)

    descriptors, diff_ids, written = [], [], 0
    for layer in reversed(image.layers):
        with (
            open(f"{top}/new", "wb") as file,
            gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        ):
            _write_layer(layer, tar := _HashedWriter(compressed, written, progress))
        written = tar.written
        diff_ids.append(f"sha256:{tar.hash.hexdigest()}")
        descriptors.append(keep("layer.v1.tar+gzip"))
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(image.created))
    facts = {
        "created": created,
        "architecture": config.ARCHITECTURE,
        "os": "linux",
        "config": {"Env": list(map("=".join, image.env)), "WorkingDir": image.working_dir or ""},
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "history": [{"created": created, "created_by": "jail"} for _ in diff_ids],
    }
    write("new", facts)
    manifest = {"config": keep("config.v1+json"), "layers": descriptors}
    write("new", {"schemaVersion": 2, "mediaType": f"{_TYPE}.manifest.v1+json", **manifest})
    tag = {"annotations": {"org.opencontainers.image.ref.name": "latest"}}
    write("index.json", {"schemaVersion": 2, "manifests": [keep("manifest.v1+json") | tag]})
    write("oci-layout", {"imageLayoutVersion": "1.0.0"})


class _HashedWriter:
    def __init__(
        self, file: gzip.GzipFile, written: int, progress: Callable[[int], object]
    ) -> None:
        self._file, self._progress = file, progress
        self.hash, self.written = hashlib.sha256(), written

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.hash.update(data)
        self.written += len(data)
        self._progress(self.written)


def _write_layer(top: str, file: _HashedWriter) -> None:
    first_names: dict[int, str] = {}
    holes = 0
    with tarfile.open(fileobj=cast(IO[bytes], file), mode="w|") as archive:
        for entry in layers.walk(top):
            status, path = entry.status, entry.path.removeprefix("./")
            if entry.name.startswith(TAR_WHITEOUT):
                raise JailError(f"cannot export /{path:.200}: in OCI that name means a deletion")
            member = tarfile.TarInfo(path)
            member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
            if stat.S_ISDIR(status.st_mode):
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
                with layers.entered(entry.name, entry.directory) as fd:
                    if path != "." and layers.is_opaque(fd):
                        archive.addfile(tarfile.TarInfo(f"{path}/{TAR_OPAQUE}"))
            elif stat.S_ISLNK(status.st_mode):
                member.type = tarfile.SYMTYPE
                member.linkname = os.readlink(entry.name, dir_fd=entry.directory)
                archive.addfile(member)
            elif stat.S_ISFIFO(status.st_mode):
                member.type = tarfile.FIFOTYPE
                archive.addfile(member)
            elif not stat.S_ISREG(status.st_mode):
                # A whiteout, or a socket: tar cannot hold one, but it must still cover what the
                # layers below have.
                whiteout = os.path.join(os.path.dirname(path), TAR_WHITEOUT + entry.name)
                archive.addfile(tarfile.TarInfo(whiteout))
            elif status.st_ino in first_names:
                member.type, member.linkname = tarfile.LNKTYPE, first_names[status.st_ino]
                archive.addfile(member)
            else:
                first_names[status.st_ino], member.size = path, status.st_size
                holes += max(status.st_size - 512 * status.st_blocks, 0)
                if holes > _MAX_HOLES:
                    raise JailError(
                        f"cannot export /{path:.200}: with it, the layer's sparse files have "
                        f"more than {_MAX_HOLES >> 30}G of holes, the limit"
                    )
                fd = os.open(entry.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=entry.directory)
                with open(fd, "rb") as content:
                    archive.addfile(member, content)
