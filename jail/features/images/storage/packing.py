"""Writing a stored image as an OCI layout, each stored layer as one layer.

Only root of a user namespace can read it all, and sees its owners: see `exporting.write_layout`.
"""

import contextlib
import gzip
import hashlib
import json
import os
import stat
import tarfile
import time
from typing import IO, Any, cast

from jail.errors import JailError
from jail.features.images.storage import config, layers, platforms, sizes, store
from jail.features.images.storage.layers import TAR_OPAQUE, TAR_WHITEOUT

_TYPE = "application/vnd.oci.image"
_MAX_HOLES = 16 << 30


def write(fields: list[Any], top: str, compress: bool, copy_acls: bool) -> None:
    """`fields` are an Image's. It prints the bytes done, so it also ends when its caller has."""
    image = store.Image(*fields)
    os.makedirs(blobs := f"{top}/blobs/sha256")

    def keep(kind: str, digest: str | None = None) -> dict[str, Any]:
        """Give the file `new` its place among the blobs, and describe it."""
        with open(f"{top}/new", "rb") as file:
            digest = digest or hashlib.file_digest(file, "sha256").hexdigest()
            size = file.seek(0, os.SEEK_END)
        os.rename(f"{top}/new", f"{blobs}/{digest}")
        return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": size}

    def dump(name: str, value: object) -> None:
        with open(f"{top}/{name}", "w") as file:
            json.dump(value, file)

    descriptors, diff_ids, written = [], [], 0
    for layer in reversed(image.layers):
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(open(f"{top}/new", "wb"))
            if compress:
                file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
            _write_layer(layer, tar := _HashedWriter(file, written), copy_acls)
        written, digest = tar.written, tar.hash.hexdigest()
        diff_ids.append(f"sha256:{digest}")
        descriptors.append(keep("layer.v1.tar+gzip") if compress else keep("layer.v1.tar", digest))
    dump("new", _configuration(image, diff_ids))
    manifest = {"config": keep("config.v1+json"), "layers": descriptors}
    dump("new", {"schemaVersion": 2, "mediaType": f"{_TYPE}.manifest.v1+json", **manifest})
    tag = {"annotations": {"org.opencontainers.image.ref.name": "latest"}}
    dump("index.json", {"schemaVersion": 2, "manifests": [keep("manifest.v1+json") | tag]})
    dump("oci-layout", {"imageLayoutVersion": "1.0.0"})


def _configuration(image: store.Image, diff_ids: list[str]) -> dict[str, object]:
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(image.created))
    settings = {
        "Env": list(map("=".join, image.env)),
        "WorkingDir": image.working_dir,
        "User": image.user,
        "Entrypoint": image.entrypoint,
        "Cmd": image.command,
        "Shell": image.shell,
        "OnBuild": image.on_build,
        "Healthcheck": image.healthcheck and _healthcheck(store.Healthcheck(*image.healthcheck)),
    }
    history: list[object] = [{"created": created, "created_by": "jail"} for _ in diff_ids]
    if image.shell:  # For a build on this image: see api/shell_form.py.
        history.append({"created_by": f"SHELL {json.dumps(image.shell)}", "empty_layer": True})
    return {
        "created": created,
        "architecture": platforms.ARCHITECTURE,
        "os": "linux",
        "config": {key: value for key, value in settings.items() if value},
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "history": history,
    }


def _healthcheck(check: store.Healthcheck) -> dict[str, object]:
    times = (round(each * 1e9) for each in (check.interval, check.timeout, check.start_period))
    named = dict(zip(config.HEALTHCHECK_TIMES, times, strict=True))
    return {"Test": check.test, **named, "Retries": check.retries}


class _HashedWriter:
    def __init__(self, file: IO[bytes], written: int) -> None:
        self._file, self._start, self._due = file, written, written
        self.hash, self.written = hashlib.sha256(), written

    def tell(self) -> int:
        return self.written - self._start

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self.hash.update(data)
        self.written += len(data)
        if self.written >= self._due:
            self._due = self.written + sizes.CHUNK
            print(self.written, flush=True)


def _member(entry: layers.LayerFile, copy_acls: bool) -> tarfile.TarInfo:
    member, status = tarfile.TarInfo(entry.path.removeprefix("./")), entry.status
    member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    member.uid, member.gid = status.st_uid, status.st_gid
    path, headers = f"/proc/self/fd/{entry.directory}/{entry.name}", {}
    for name in sorted(filter(layers.is_kept, os.listxattr(path, follow_symlinks=False))):
        if "=" in name:
            raise JailError(f"cannot export /{member.name:.200}: an attribute's name has = in it")
        value = os.getxattr(path, name, follow_symlinks=False)
        # Only the copy, or each file that buildah unpacks would inherit its directory's ACL.
        is_copied = copy_acls and name in layers.ACL_COPIES and not stat.S_ISFIFO(status.st_mode)
        key = f"SCHILY.xattr.{layers.ACL_COPIES[name] if is_copied else name}"
        headers[key] = value.decode(errors="surrogateescape")
    member.pax_headers = headers
    return member


def _write_layer(top: str, file: _HashedWriter, copy_acls: bool) -> None:
    first_names: dict[int, str] = {}
    holes = 0
    with tarfile.TarFile(
        fileobj=cast(IO[bytes], file), mode="w", encoding="utf-8", copybufsize=sizes.CHUNK
    ) as archive:
        for entry in layers.walk(top):
            member, status = _member(entry, copy_acls), entry.status
            path = member.name
            if entry.name.startswith(TAR_WHITEOUT):
                raise JailError(f"cannot export /{path:.200}: in OCI that name means a deletion")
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
