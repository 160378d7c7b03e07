"""What surrounds each RUN step, so that the image gets all that the step wrote.

buildah throws away a step's ACLs and, before its version 1.37, what the step writes below a VOLUME.
So the runtime that buildah is given calls this program before and after crun runs a step.
The system's Python runs it, confined as buildah is, so it imports nothing of jail's.
"""

from __future__ import annotations

import base64
import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from typing import Any

_LAYERS, _IMAGES = "/store/overlay", "/store/overlay-images"
_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
_ONLY_A_MODE = 28  # The size of an ACL that names no user or group.


def _load(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def _mounts() -> dict[str, str]:
    """The kernel's line for each mount point."""
    with open("/proc/self/mountinfo", errors="replace") as lines:
        return {line.split()[4]: line for line in lines}


def _steps_layer(mounts: dict[str, str]) -> str:
    root = next(line for point, line in mounts.items() if point.endswith("/mnt/rootfs"))
    layer: str = re.findall(r"upperdir=[^,]*?(\w+)/diff", root)[0]
    return f"{_LAYERS}/{layer}"


def _drop_volumes(bundle: str, mounts: dict[str, str]) -> None:
    own_files = f"lowerdir={_steps_layer(mounts)}/merged"

    def is_volume(source: str, options: list[str]) -> bool:
        """By buildah's version, a directory made for it, or an overlay on the step's own files."""
        is_overlay = any(option.startswith(own_files) for option in options)
        return is_overlay or "/buildah-volumes/" in mounts.get(source, "")

    container = _load(f"{bundle}/config.json")
    container["mounts"] = [
        each
        for each in container["mounts"]
        if not is_volume(each["source"], each.get("options", []))
    ]
    with open(f"{bundle}/config.json", "w") as file:
        json.dump(container, file)


def _walk(top: str, path: str = "") -> Iterator[tuple[str, set[str]]]:
    """Each path from `top`, with the names of its attributes."""
    for entry in os.scandir(top + path):
        yield f"{path}/{entry.name}", set(os.listxattr(entry.path, follow_symlinks=False))
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(top, f"{path}/{entry.name}")


def _copy_acls(top: str, copies: dict[str, str]) -> None:
    if copies.keys() & os.listxattr(top):
        sys.exit("jail: a build cannot keep an ACL on /")
    for path, names in _walk(top):
        for acl, copy in copies.items():
            if acl in names and not (os.path.isfile(top + path) or os.path.isdir(top + path)):
                sys.exit(f"jail: a build cannot keep an ACL on the special file {path}")
            if acl in names:
                os.setxattr(top + path, copy, os.getxattr(top + path, acl))
            elif copy in names:
                os.removexattr(top + path, copy)


def _restore_acls(top: str, copies: dict[str, str]) -> None:
    for path, names in _walk(top):
        for acl, copy in copies.items():
            if copy in names:
                mode = stat.S_IMODE(os.stat(top + path).st_mode)
                os.setxattr(top + path, acl, os.getxattr(top + path, copy))
                os.chmod(top + path, mode)  # COPY --chmod may have changed it since.


def _written_by_buildah() -> Iterator[str]:
    """The layers of COPY, ADD and WORKDIR. The history marks all but a RUN with `#(nop)`."""
    index = f"{_IMAGES}/images.json"
    for image in _load(index) if os.path.exists(index) else ():
        name = base64.b64encode(f"sha256:{image['id']}".encode()).decode()
        last = (_load(f"{_IMAGES}/{image['id']}/={name}").get("history") or [{}])[-1]
        if "#(nop)" in last.get("created_by", "") and not last.get("empty_layer"):
            yield f"{_LAYERS}/{image['layer']}"


def _refuse_lost_acls(layer: str) -> None:
    """No program of ours runs between buildah's own writing and its commit, to copy their ACLs."""
    if not os.path.exists(f"{layer}/lower"):
        return
    with open(f"{layer}/lower") as file:
        lower = [f"{_LAYERS}/{link}" for link in file.read().split(":")]

    def acls_beneath(path: str) -> dict[str, bytes] | None:
        """None unless `path` was a directory."""
        old = next((top + path for top in lower if os.path.lexists(top + path)), None)
        if old is None or not stat.S_ISDIR(os.lstat(old).st_mode):
            return None
        return {acl: os.getxattr(old, acl) for acl in {_ACCESS, _DEFAULT} & {*os.listxattr(old)}}

    directories: dict[str, dict[str, bytes]] = {}  # Those that were there, and their ACLs.
    for path, names in _walk(f"{layer}/diff"):
        mode = os.lstat(f"{layer}/diff{path}").st_mode
        default = directories.get(os.path.dirname(path), {}).get(_DEFAULT, b"")
        if stat.S_ISDIR(mode) and (old := acls_beneath(path)) is not None:
            directories[path], is_lost = old, not names >= old.keys()
        elif stat.S_ISDIR(mode):
            is_lost = bool(default) and _DEFAULT not in names
        else:
            is_lost = stat.S_ISREG(mode) and len(default) > _ONLY_A_MODE and _ACCESS not in names
        if is_lost:
            sys.exit(
                f"jail: {path} would lack its ACL, since buildah's COPY, ADD and WORKDIR keep "
                "none; make it with RUN mkdir or RUN cp, or set the directory's ACL afterwards"
            )


def _mend_new_layers(copies: dict[str, str], *steps_layer: str) -> None:
    """Those that buildah has made since the last step. The step's own has only buildah's files."""
    layers = (f"{_LAYERS}/{name}" for name in os.listdir(_LAYERS) if name != "l")
    new = {each for each in layers if os.path.isdir(each) and not os.path.exists(f"{each}/mended")}
    for layer in new:
        _restore_acls(f"{layer}/diff", copies)
        os.mknod(f"{layer}/mended")
    for layer in new & {*_written_by_buildah(), *steps_layer}:
        _refuse_lost_acls(layer)


def main(acl_copies: str, *words: str) -> None:
    """`words` are crun's, or none after the last step.

    buildah keeps `user.` attributes, so until the image is stored each ACL has a copy in one.
    `acl_copies` has their names, as JSON.
    """
    copies, mounts = json.loads(acl_copies), _mounts()
    if not words:
        _mend_new_layers(copies)
    elif "create" in words:
        _drop_volumes(words[words.index("--bundle") + 1], mounts)
        _mend_new_layers(copies, _steps_layer(mounts))
    else:
        _copy_acls(f"{_steps_layer(mounts)}/diff", copies)


if __name__ == "__main__":
    main(*sys.argv[1:])
