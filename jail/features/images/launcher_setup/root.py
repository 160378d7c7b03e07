"""Making an image the jail's root.

From the top: the jail's writable layer, a thin one with all that jail itself makes, and the
image's layers. Each mount point and every directory above it is in the thin layer, where it stands
in for any link of the image's. So nothing is made, or mounted, by a path that the image decides.
"""

import os
from collections.abc import Sequence

from jail.errors import SetupError
from jail.features.images.launcher_setup import lockdown
from jail.features.images.storage import layers
from jail.launcher.job import Job, LaunchStep
from jail.launcher.setup import tree
from jail.linux import mounts
from jail.linux.descriptors import close_all, closing
from jail.protocol.spec import Step, StepKind, Supplied, made_in_image

_NEW_ROOT = "/image"


class ImageStep(LaunchStep):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.spec.image is not None
        self._image = job.spec.image

    def before_gathering(self) -> None:
        if (layer := self.job.supplied.layer_directory) is None:
            raise SetupError("no directory was supplied for the image's writable layer")
        paths = [f"{layer}/{name}" for name in ("upper", "work", "thin")]
        paths += filter(None, [self.job.supplied.plain_layer])
        upper, work, thin, *lowers = map(mounts.open_path, [*paths, *self._image.layers])
        before = mounts.open_path(".")  # A stage's directory, if there is one.
        os.chdir("/proc/self/fd")  # So that each layer goes by its descriptor's number alone.
        names = list(map(str, lowers))
        # `work` is still empty, and serves as the second layer that overlayfs demands.
        with closing(tree.overlay_to_read("mount the image", [*names, str(work)])) as image:
            _fill(thin, image, self.job.spec.steps, self.job.supplied)
        os.chdir("/proc/self/fd")
        self._merged = tree.overlay("mount the image", str(upper), str(work), [str(thin), *names])
        if self.job.spec.syscalls.root:
            mounts.honour_set_id(self._merged)
        os.fchdir(before)
        close_all([upper, work, thin, before, *lowers])

    def set_sysctls(self) -> None:
        with open("/proc/sys/net/ipv4/ip_unprivileged_port_start", "w") as setting:
            setting.write("0")  # As under a container engine. The ports are the jail's own.

    def switch_root(self) -> None:
        """Of bubblewrap's tree only /proc and /dev remain.

        Init and the holder move too. They have loaded all that they ever will.
        """
        lockdown.forbid_loading()
        os.mkdir(_NEW_ROOT)
        tree.mount(_NEW_ROOT, self._merged)
        for path in ("/proc", "/dev"):
            with closing(mounts.open_path(path)) as moved:
                tree.mount(_NEW_ROOT + path, moved)
        os.fchdir(self._merged)
        os.close(self._merged)
        mounts.make_root_here()

    def before_confining(self, init: int, enforced: dict[str, str]) -> None:
        # Landlock's right to write the image's root holds in every mount below it.
        enforced |= {"files": "mounts", "image": self._image.source}
        enforced["users"] = "real" if self.job.spec.id_maps else "one"


def _fill(thin: int, image: int, steps: Sequence[Step], supplied: Supplied) -> None:
    os.fchdir(thin)
    made = [steps[n]._replace(target=steps[n].target.lstrip("/")) for n in made_in_image(steps)]
    for step in made:
        os.close(mounts.open_path(f"./{os.path.dirname(step.target)}/."))  # Fails on any link.
        tree.make(step, supplied)
    for step in made:
        if step.kind == StepKind.DIRECTORY and not _stand_in(image, step.target) and step.source:
            os.chmod(step.target, int(step.source, 8))


def _stand_in(image: int, path: str) -> bool:
    """Give a directory of ours the owner and modes of the image's, if that has one there."""
    try:
        with (
            closing(mounts.open_path(path, image)) as found,
            layers.entered(".", found) as theirs,
            layers.entered(path, None) as ours,
        ):
            layers.copy_attributes(theirs, ours)
    except OSError as error:
        if error.errno not in mounts.NOTHING_THERE:
            raise
        return False
    return True
