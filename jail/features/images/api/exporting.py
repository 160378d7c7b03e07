"""Writing an image in the OCI format, each stored layer as one layer."""

import contextlib
import os
import shutil
import tarfile
from collections.abc import Callable
from typing import IO

from jail.errors import JailError
from jail.features.images import calling
from jail.features.images.storage import changes, layers, packing, rights, store
from jail.linux import mounts
from jail.linux.descriptors import closing
from jail.terminal import output
from jail.text import printable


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
        write_layout(image, work, progress=progress)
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


def write_layout(
    image: store.Image,
    top: str,
    *,
    compress: bool = True,
    copy_acls: bool = False,
    progress: Callable[[int], object] = int,
) -> None:
    """Make the directory `top`, which no jail may write, a layout with the tag `latest`.

    The caller holds `image`. The layout has one layer for each of `image.layers`, and the same
    bytes each time. `progress` is told the bytes so far. `copy_acls` is for a build's base: see
    building/steps.py.
    """
    tools, said = rights.tools(), b""
    store.check_ids(image, tools.id_maps.ranges if tools.id_maps else None)
    arguments = image, os.path.abspath(top), compress, copy_acls
    with rights.as_root(tools) as root, calling.started(root, packing.write, *arguments) as process:
        assert process.stdout
        for line in map(bytes.strip, process.stdout):
            if line.isdigit():
                progress(int(line))
            else:
                said = line
        process.wait()
    if process.returncode:
        raise JailError(printable(os.fsdecode(said)) or "the process that packs it died")
