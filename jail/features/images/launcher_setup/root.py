"""Making an image the jail's root.

From the top: the jail's writable layer, a thin one with all that jail itself makes, and the
image's layers. Each mount point and every directory above it is in the thin layer, where it stands
in for any link of the image's. So nothing is made, or mounted, by a path that the image decides.
"""

import os
from collections.abc import Sequence

from jail.errors import SetupError
from jail.features.images.launcher_setup import lockdown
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
        upper, work, *lowers = map(mounts.open_path, [*paths, *self._image.layers])
        before = mounts.open_path(".")  # A stage's directory, if there is one.
        _fill(lowers[0], self.job.spec.steps, self.job.supplied)
        os.chdir("/proc/self/fd")  # So that each layer goes by its descriptor's number alone.
        self._merged = tree.overlay("mount the image", str(upper), str(work), [*map(str, lowers)])
        os.fchdir(before)
        close_all([upper, work, before, *lowers])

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


def _fill(thin: int, steps: Sequence[Step], supplied: Supplied) -> None:
    os.fchdir(thin)
    for number in made_in_image(steps):
        step = steps[number]._replace(target=steps[number].target.lstrip("/"))
        os.close(mounts.open_path(f"./{os.path.dirname(step.target)}/."))  # Fails on any link.
        tree.make(step, supplied)
        if step.kind == StepKind.DIRECTORY and step.source:
            os.chmod(step.target, int(step.source, 8))
