"""What surrounds each RUN step, so that the image gets all that the step wrote.

buildah throws away a step's ACLs and, before its version 1.37, what the step writes below a VOLUME.
So the runtime that buildah is given calls this program before and after crun runs a step.
The system's Python runs it, confined as buildah is, so it imports nothing of jail's.
"""

from __future__ import annotations

import json
import os
import re
import stat
import sys
from collections.abc import Iterator

# buildah keeps `user.` attributes. So each ACL has a copy in one, until the image is stored.
# storage/layers.py has the same names, for that.
_COPIES = {f"system.posix_acl_{kind}": f"user.jail.acl.{kind}" for kind in ("access", "default")}
_LAYERS = "/store/overlay"


def _mounts() -> dict[str, str]:
    """The kernel's line for each mount point."""
    with open("/proc/self/mountinfo", errors="replace") as lines:
        return {line.split()[4]: line for line in lines}


def _steps_layer() -> str:
    root = next(line for point, line in _mounts().items() if point.endswith("/mnt/rootfs"))
    layer: str = re.findall(r"upperdir=[^,]*?(\w+)/diff", root)[0]
    return f"{_LAYERS}/{layer}"


def _drop_volumes(bundle: str) -> None:
    mounts, own_files = _mounts(), f"lowerdir={_steps_layer()}/merged"

    def is_volume(source: str, options: list[str]) -> bool:
        """By buildah's version, a directory made for it, or an overlay on the step's own files."""
        is_overlay = any(option.startswith(own_files) for option in options)
        return is_overlay or "/buildah-volumes/" in mounts.get(source, "")

    with open(f"{bundle}/config.json", encoding="utf-8") as file:
        container = json.load(file)
    container["mounts"] = [
        each
        for each in container["mounts"]
        if not is_volume(each["source"], each.get("options", []))
    ]
    with open(f"{bundle}/config.json", "w") as file:
        json.dump(container, file)


def _with_attributes(directory: str) -> Iterator[tuple[str, list[str]]]:
    for entry in os.scandir(directory):
        if names := os.listxattr(entry.path, follow_symlinks=False):
            yield entry.path, names
        if entry.is_dir(follow_symlinks=False):
            yield from _with_attributes(entry.path)


def _restore_acls() -> None:
    """In each layer that buildah has unpacked since the last step."""
    for layer in (f"{_LAYERS}/{name}" for name in os.listdir(_LAYERS)):
        if os.path.isdir(f"{layer}/diff") and not os.path.exists(f"{layer}/has-acls"):
            for path, names in _with_attributes(f"{layer}/diff"):
                for acl, copy in _COPIES.items():
                    if copy in names:
                        mode = stat.S_IMODE(os.stat(path).st_mode)
                        os.setxattr(path, acl, os.getxattr(path, copy))
                        os.chmod(path, mode)  # COPY --chmod may have changed it since.
            os.mknod(f"{layer}/has-acls")


def _copy_acls(top: str) -> None:
    if _COPIES.keys() & os.listxattr(top):
        sys.exit("jail: a build cannot keep an ACL on /")
    for path, names in _with_attributes(top):
        for acl, copy in _COPIES.items():
            if acl in names and not (os.path.isfile(path) or os.path.isdir(path)):
                sys.exit(f"jail: a build cannot keep an ACL on the special file {path[len(top) :]}")
            if acl in names:
                os.setxattr(path, copy, os.getxattr(path, acl))
            elif copy in names:
                os.removexattr(path, copy)


def main(words: list[str]) -> None:
    """`words` are crun's."""
    if "create" in words:
        _drop_volumes(words[words.index("--bundle") + 1])
        _restore_acls()
    else:
        _copy_acls(f"{_steps_layer()}/diff")


if __name__ == "__main__":
    main(sys.argv[1:])
