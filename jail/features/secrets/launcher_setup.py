"""The mask layer. Below an overlay the host cannot take a cover away, or add a masked name."""

import contextlib
import os
import stat

from jail.launcher.job import LaunchStep, send_overlay
from jail.launcher.setup import tree
from jail.linux import mounts
from jail.linux.descriptors import closing, write_all
from jail.protocol.spec import MASK_AT, StepKind


class MaskStep(LaunchStep):
    _merged: int | None = None

    def before_gathering(self) -> None:
        spec = self.job.spec
        with closing(mounts.fsmount("tmpfs")) as mask, closing(mounts.open_path(MASK_AT)) as at:
            for path, mode, content in spec.mask[1:]:
                _make(mask, path, mode, content)
            for path, mode, _ in reversed(spec.mask):
                if mode:
                    os.chmod(path or ".", stat.S_IMODE(mode), dir_fd=mask)
            mounts.move_mount(mask, at)
        if spec.overlay is None:  # A stage lays its own overlay on the mask.
            self._overlay(spec.steps[self._workspace_step()].source)

    def _workspace_step(self) -> int:
        spec = self.job.spec
        binds = (
            n for n, s in enumerate(spec.steps) if s.kind == StepKind.BIND and s.target == spec.cwd
        )
        return next(binds)

    def _overlay(self, workspace: str) -> None:
        """The kernel refuses with a mount below the workspace, or without overlayfs."""
        with closing(tree.open_planned(workspace)) as host, contextlib.suppress(OSError):
            self._merged = mounts.fsmount("overlay", lowerdir=f"{MASK_AT}:/proc/self/fd/{host}")
        if self._merged is not None:
            send_overlay(self.job, self._merged)

    def after_gathering(self, trees: dict[int, int]) -> None:
        if self._merged is not None:
            number = self._workspace_step()
            mounts.mount_setattr(
                self._merged, tree.attributes_of(self.job.spec.steps[number].flags)
            )
            os.close(trees[number])
            trees[number] = self._merged

    def before_confining(self, init: int, enforced: dict[str, str]) -> None:
        is_masked = self._merged is not None or self.job.spec.overlay
        enforced["secrets"] = "overlayfs" if is_masked else "mounts"


def _make(mask: int, path: str, mode: int, content: str) -> None:
    if stat.S_ISDIR(mode):
        os.mkdir(path, dir_fd=mask)
    elif mode:
        with closing(os.open(path, os.O_WRONLY | os.O_CREAT, dir_fd=mask)) as fd:
            write_all(fd, os.fsencode(content))
    else:
        os.mknod(path, stat.S_IFCHR, 0, dir_fd=mask)  # A whiteout.
