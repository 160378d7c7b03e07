"""Looking into an image's layers as overlayfs would merge them.

They are hostile, and a running jail's own layer changes meanwhile. So the host's kernel follows no
link here: `resolve` follows them, with the image as the root.
"""

import contextlib
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

from jail.features.images.storage.layers import MAX_DEPTH, is_opaque
from jail.linux.descriptors import closing
from jail.linux.mounts import open_path
from jail.plan.host import Resolved, walk
from jail.plan.rules import Rank, Rules, ancestors, within


def is_in_image(rules: Rules, path: str) -> bool:
    """Whether `path` lies in the image or its layer. A scratch workspace does."""
    above = filter(None, map(rules.get, (path, *ancestors(path))))
    mounts = (r for r in above if r.visible and (r.origin or r.rank != Rank.WORKSPACE))
    return not within(path, "/dev") and not any(mounts)


class _Entry(NamedTuple):
    mode: int  # 0 if nothing is there.
    layers: tuple[str, ...]  # Where it comes from, topmost first. Only a directory has several.


class ImageTree:
    """Paths are absolute. Except for `resolve` and `read`, their directories must not be links."""

    def __init__(self, layers: Sequence[str]) -> None:
        self._entries = {"": _Entry(stat.S_IFDIR | 0o755, tuple(layers))}

    def is_closed(self, directory: str) -> bool:
        """Whether its owner keeps us from looking in, so that all in it seems absent."""
        layers = self._entry(directory.rstrip("/")).layers
        return not all(os.access(layer + directory, os.X_OK) for layer in layers)

    def _entry(self, path: str) -> _Entry:
        if path.count("/") > MAX_DEPTH:
            return _Entry(0, ())
        if path not in self._entries:
            parent = self._entry(path.rpartition("/")[0])
            self._entries[path] = _merge(path, parent.layers if stat.S_ISDIR(parent.mode) else ())
        return self._entries[path]

    def mode(self, path: str) -> int:
        return self._entry(path.rstrip("/")).mode

    def link_text(self, path: str) -> str:
        try:
            with closing(open_path(self._entry(path).layers[0] + path)) as fd:
                return os.readlink("", dir_fd=fd)
        except OSError:  # Replaced meanwhile: let it resolve to nothing, as a loop does.
            return path

    def resolve(self, path: str) -> Resolved:
        return walk(path, self.mode, self.link_text)

    def read(self, path: str, limit: int = 1 << 22) -> bytes:
        """The start of a regular file, or nothing."""
        found = self.resolve(path)
        if found.is_file:
            stored = self._entry(found.path).layers[0] + found.path
            with contextlib.suppress(OSError), closing(open_path(stored)) as fd:
                if stat.S_ISREG(os.fstat(fd).st_mode):
                    with open(f"/proc/self/fd/{fd}", "rb") as file:
                        return file.read(limit)
        return b""


def _merge(path: str, layers: Sequence[str]) -> _Entry:
    mode, sources = 0, list[str]()
    for layer in layers:
        with contextlib.suppress(OSError), closing(open_path(layer + path)) as fd:
            found = os.fstat(fd)
            is_whiteout = stat.S_ISCHR(found.st_mode) and found.st_rdev == 0
            is_dir = stat.S_ISDIR(found.st_mode)
            if is_whiteout or (sources and not is_dir):
                break
            mode = mode or found.st_mode
            sources.append(layer)
            if not is_dir or is_opaque(f"/proc/self/fd/{fd}"):
                break
    return _Entry(mode, tuple(sources))
