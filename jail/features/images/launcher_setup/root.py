"""Making an image the jail's root.

From the top: the jail's writable layer, a thin one with all that jail itself makes, and the
image's layers. Each mount point and every directory above it is in the thin layer, where it stands
in for any link of the image's. So nothing is made, or mounted, by a path that the image decides.
"""

import os
from collections.abc import Sequence

from jail.errors import SetupError
from jail.launcher.setup import tree
from jail.linux import mounts
from jail.linux.descriptors import close_all
from jail.protocol.spec import Spec, Step, StepKind, Supplied, made_in_image

_NEW_ROOT = "/image"


def gather(spec: Spec, supplied: Supplied) -> int | None:
    """The merged tree, detached, if there is an image. Call just before `tree.gather`."""
    if spec.image is None:
        return None
    if supplied.layer_directory is None:
        raise SetupError("no directory was supplied for the image's writable layer")
    paths = [f"{supplied.layer_directory}/{name}" for name in ("upper", "work", "thin")]
    upper, work, thin, *layers = map(mounts.open_path, [*paths, *spec.image.layers])
    before = mounts.open_path(".")  # A stage's directory, if there is one.
    _fill(thin, spec.steps, supplied)
    merged = _merge(upper, work, [thin, *layers])
    os.fchdir(before)
    close_all([upper, work, thin, before, *layers])
    return merged


def _fill(thin: int, steps: Sequence[Step], supplied: Supplied) -> None:
    os.fchdir(thin)
    for number in made_in_image(steps):
        step = steps[number]._replace(target=steps[number].target.lstrip("/"))
        os.close(mounts.open_path(f"./{os.path.dirname(step.target)}/."))  # Fails on any link.
        tree.make(step, supplied)
        if step.kind == StepKind.DIRECTORY and step.source:
            os.chmod(step.target, int(step.source, 8))


def _merge(upper: int, work: int, lowers: Sequence[int]) -> int:
    # An option has room for 255 bytes, so each layer goes by its descriptor's number alone.
    os.chdir("/proc/self/fd")
    layers = {"upperdir": str(upper), "workdir": str(work), "lowerdir": ":".join(map(str, lowers))}
    try:
        # Without `volatile`, closing the jail would sync the whole filesystem.
        merged = mounts.fsmount("overlay", userxattr=None, volatile=None, **layers)
        # Where it cannot mark directories, overlayfs carries on, and brings deleted files back.
        os.setxattr(str(work), "user.jail", b"")
    except OSError as error:
        raise SetupError(
            f"cannot mount the image: {error.strerror}. It needs the kernel's overlay module, and "
            "a state directory on a local filesystem that has user xattrs and is not itself an "
            "overlay (see XDG_STATE_HOME)"
        ) from None
    return merged


def switch(merged: int) -> None:
    """Call in the jail's mount namespace. Of bubblewrap's tree only /proc and /dev remain.

    Init and the holder move too. They have loaded all that they ever will.
    """
    os.mkdir(_NEW_ROOT)
    tree.mount(_NEW_ROOT, merged)
    for path in ("/proc", "/dev"):
        moved = mounts.open_path(path)
        tree.mount(_NEW_ROOT + path, moved)
        os.close(moved)
    os.fchdir(merged)
    os.close(merged)
    mounts.make_root_here()
