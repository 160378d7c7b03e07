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

REFUSAL = "jail refuses this build: "  # buildah wraps it in words of its own.
_LAYERS, _IMAGES = "/store/overlay", "/store/overlay-images"
_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
_ONLY_A_MODE = 28  # The size of an ACL that names no user or group.


def _refuse(problem: str) -> None:
    sys.exit(REFUSAL + problem)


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
        _refuse("a build cannot keep an ACL on /")
    for path, names in _walk(top):
        for acl, copy in copies.items():
            if acl in names and not (os.path.isfile(top + path) or os.path.isdir(top + path)):
                _refuse(f"a build cannot keep an ACL on the special file {path}")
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


def _steps_of_buildah() -> Iterator[tuple[str, str | None]]:
    """Each layer that a COPY or ADD made, or each that a WORKDIR followed, with that directory.

    The history marks every step but a RUN with `#(nop)`.
    """
    index = f"{_IMAGES}/images.json"
    for image in _load(index) if os.path.exists(index) else ():
        name = base64.b64encode(f"sha256:{image['id']}".encode()).decode()
        config = _load(f"{_IMAGES}/{image['id']}/={name}")
        last = (config.get("history") or [{}])[-1]
        if image.get("layer") and "#(nop)" in (made_by := last.get("created_by", "")):
            if not last.get("empty_layer"):
                yield f"{_LAYERS}/{image['layer']}", None
            elif "#(nop) WORKDIR" in made_by:
                yield f"{_LAYERS}/{image['layer']}", config["config"]["WorkingDir"]


def _beneath(layer: str) -> list[str]:
    """The directories of the layers that it lies on, the nearest first."""
    if not os.path.exists(f"{layer}/lower"):
        return []
    with open(f"{layer}/lower") as file:
        return [f"{_LAYERS}/{link}" for link in file.read().split(":")]


def _acls_of_directory(tops: list[str], path: str) -> dict[str, bytes] | None:
    """None unless these layers have a directory at `path`."""
    found = next((top + path for top in tops if os.path.lexists(top + path)), None)
    if found is None or not stat.S_ISDIR(os.lstat(found).st_mode):
        return None
    return {acl: os.getxattr(found, acl) for acl in {_ACCESS, _DEFAULT} & {*os.listxattr(found)}}


def _refuse_lost_acl(path: str) -> None:
    """No program of ours runs between buildah's own writing and its commit, to copy its ACLs."""
    _refuse(
        f"{path} would lack the ACL that its directory gives, since COPY, ADD and WORKDIR keep "
        "none; make a directory with RUN mkdir, and COPY a file elsewhere and RUN cp it there"
    )


def _check_copied(layer: str) -> None:
    beneath = _beneath(layer)
    directories: dict[str, dict[str, bytes]] = {}  # Those that were there, and their ACLs.
    for path, names in _walk(f"{layer}/diff") if beneath else ():
        mode = os.lstat(f"{layer}/diff{path}").st_mode
        default = directories.get(os.path.dirname(path), {}).get(_DEFAULT, b"")
        if stat.S_ISDIR(mode) and (old := _acls_of_directory(beneath, path)) is not None:
            directories[path], is_lost = old, not names >= old.keys()
        elif stat.S_ISDIR(mode):
            is_lost = bool(default) and _DEFAULT not in names
        else:
            is_lost = stat.S_ISREG(mode) and len(default) > _ONLY_A_MODE and _ACCESS not in names
        if is_lost:
            _refuse_lost_acl(path)


def _check_working_directory(layer: str, path: str) -> None:
    """An old buildah leaves it to a later step to make, or to the image's user."""
    tops, nearest = [f"{layer}/diff", *_beneath(layer)], (path := os.path.normpath(path))
    while (acls := _acls_of_directory(tops, nearest)) is None and nearest.strip("/"):
        nearest = os.path.dirname(nearest)
    if nearest != path and _DEFAULT in (acls or ()):
        _refuse_lost_acl(path)


def _mend_new_layers(copies: dict[str, str]) -> None:
    """Those that buildah has made since the last step."""
    layers = (f"{_LAYERS}/{name}" for name in os.listdir(_LAYERS) if name != "l")
    new = {each for each in layers if os.path.isdir(each) and not os.path.exists(f"{each}/mended")}
    for layer in new:
        _restore_acls(f"{layer}/diff", copies)
        os.mknod(f"{layer}/mended")
    for layer, working_directory in _steps_of_buildah():
        if working_directory:
            _check_working_directory(layer, working_directory)
        elif layer in new:
            _check_copied(layer)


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
        _mend_new_layers(copies)
    else:
        _copy_acls(f"{_steps_layer(mounts)}/diff", copies)


if __name__ == "__main__":
    main(*sys.argv[1:])
