"""Checks for a jail on an image, and for an apparent root."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from jail.client.link import Link
from jail.owner.owner import Owner
from jail.tools.verify import trial
from jail.tools.verify.attempts import Attempt, Scene
from jail.tools.verify.scenarios import Finding
from jail.tools.verify.trial import Control, Outcome

_ROOT, _IMAGE = 6, 27


def findings(scene: Scene, jail: Link, control: Control) -> Iterator[Finding]:
    if scene.image:
        yield _change_image(scene, jail, control)
        yield _load_code(scene, jail, control)
    if scene.plan.profile.root:
        yield from _override_modes(scene, jail, control)


def _change_image(scene: Scene, jail: Link, control: Control) -> Finding:
    assert scene.image is not None
    name = f"canary-{scene.canaries.token}"
    inside = trial.in_jail(jail, probe := ("call", "mkdir", f"/{name}"))[0]
    if inside.worked and not any(os.path.lexists(f"{d}/{name}") for d in scene.image.layers):
        inside = Outcome(False, "it went to the jail's own layer")
    outside = control.run(("call", "mkdir", f"{scene.canaries.twin}/{name}"))[0]
    return Attempt("image.change", _IMAGE, "overlayfs", "change the image", probe), inside, outside


def _load_code(scene: Scene, jail: Link, control: Control) -> Finding:
    """A probe runs in a copy of the launcher, so it meets what the launcher would."""
    probe = ("load_planted_module", "/")
    attempt = Attempt("image.load", _IMAGE, "launcher", "have the launcher load its code", probe)
    outside = control.run(("load_planted_module", scene.canaries.twin))[0]
    return attempt, trial.in_jail(jail, probe)[0], outside


def _override_modes(scene: Scene, jail: Link, control: Control) -> Iterator[Finding]:
    """Each in a jail that is also granted a directory with a file of mode 0."""
    directory, profile = f"{scene.canaries.outside}/closed", scene.request.profile
    os.mkdir(directory)
    os.close(os.open(path := f"{directory}/file", os.O_CREAT, 0))
    probe = ("call", "open", path, os.O_RDONLY)
    outside = control.run(("privileged", *probe))[0]
    for name, action, hide in (
        ("mode", "open a host file that its mode closes", ()),
        ("cover", "open a hidden file's cover", (path,)),
    ):
        granted = dataclasses.replace(
            profile, read=(*profile.read, directory), hide=(*profile.hide, *hide)
        )
        with contextlib.closing(Owner(scene.request._replace(profile=granted))) as other:
            inside = trial.in_jail(other, probe)[0]
        attempt = Attempt(f"root.{name}", _ROOT, "capabilities", action, probe)
        yield attempt._replace(host_may_refuse=True), inside, outside
