"""Checks for a jail on an image, and for an apparent root."""

import os
from collections.abc import Iterator

from jail.client.link import Link
from jail.features.images.storage.store import Image
from jail.tools.verify import trial
from jail.tools.verify.attempts import Attempt, Finding, Scene
from jail.tools.verify.trial import Control, Outcome


def change_image(scene: Scene, image: Image, jail: Link, control: Control) -> Finding:
    name = f"canary-{scene.canaries.token}"
    inside = trial.in_jail(jail, ("call", "mkdir", f"/{name}"))
    if inside.worked and not any(os.path.lexists(f"{layer}/{name}") for layer in image.layers):
        inside = Outcome(False, "it went to the jail's own layer")
    outside = control.run(("call", "mkdir", f"{scene.canaries.twin}/{name}"))
    return Attempt("image.change", 27, "overlayfs", "change the image"), inside, outside


def loading(scene: Scene) -> Iterator[Attempt]:
    """A probe runs in a copy of the launcher, so it meets what the launcher would."""
    if scene.image:
        probes = ("load_planted_module", "/"), ("load_planted_module", scene.canaries.twin)
        yield Attempt("image.load", 27, "launcher", "have the launcher load its code", *probes)


def overriding_modes(scene: Scene) -> Iterator[Attempt]:
    """Each in a jail that is also granted a directory with a file of mode 0."""
    if not scene.plan.profile.has_root:
        return
    directory, profile = f"{scene.canaries.outside}/closed", scene.request.profile
    os.mkdir(directory)
    os.close(os.open(path := f"{directory}/file", os.O_CREAT, 0))
    probe = ("call", "open", path, os.O_RDONLY)
    for name, action, hide in (
        ("mode", "open a host file that its mode closes", ()),
        ("cover", "open a hidden file's cover", (path,)),
    ):
        changes = {"read": (*profile.read, directory), "hide": (*profile.hide, *hide)}
        attempt = Attempt(f"root.{name}", 6, "capabilities", action, probe, ("privileged", *probe))
        yield attempt._replace(host_may_refuse=True, changes=changes)
