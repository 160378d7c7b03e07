"""Checks for a jail on an image, and for its root."""

import contextlib
import os
import stat
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jail
from jail.client.link import Link
from jail.features.images.storage.store import Image
from jail.tools.verify import playground, trial
from jail.tools.verify.attempts import Attempt, Finding, Scene
from jail.tools.verify.playground import Outcomes, Playground, Plays
from jail.tools.verify.trial import Control, Outcome, outcome


def change_image(scene: Scene, image: Image, opened: Link, control: Control) -> Finding:
    name = f"canary-{scene.canaries.token}"
    inside = trial.in_jail(opened, ("call", "mkdir", f"/{name}"))
    if inside.worked and not any(os.path.lexists(f"{layer}/{name}") for layer in image.layers):
        inside = Outcome(False, "it went to the jail's own layer")
    outside = control.run(("call", "mkdir", f"{scene.canaries.twin}/{name}"))
    return Attempt("image.change", 27, "overlayfs", "change the image"), inside, outside


def loading(scene: Scene) -> Iterator[Attempt]:
    """A probe runs in a copy of the launcher, so it meets what the launcher would."""
    if scene.image:
        probes = ("load_planted_module", "/"), ("load_planted_module", scene.canaries.twin)
        yield Attempt("image.load", 27, "launcher", "have the launcher load its code", *probes)


def _granting(scene: Scene, name: str) -> tuple[str, dict[str, Any]]:
    """A new directory, and the changes to the profile that make it writable."""
    os.mkdir(directory := f"{scene.canaries.outside}/{name}")
    return directory, {"write": (*scene.request.profile.write, directory)}


def as_root(scene: Scene) -> Iterator[Attempt]:
    if not scene.plan.profile.has_root:
        return
    directory, changes = _granting(scene, "granted")
    os.close(os.open(path := f"{directory}/file", os.O_CREAT, 0))
    changes["hide"] = (*scene.request.profile.hide, path)
    changes["image_user"], changes["root"] = None, True
    for name, action, *probe in (
        ("cover", "open a hidden file's cover", "call", "open", path, os.O_RDONLY),
        ("set-id", "make a set-uid file in a grant", "set_id", directory, stat.S_ISUID),
        ("capability", "give a capability to a file in a grant", "set_capability", directory),
    ):
        probes = tuple(probe), ("privileged", *probe)
        yield Attempt(
            f"root.{name}",
            28,
            "capabilities",
            action,
            *probes,
            changes=changes,
            host_may_refuse=True,
        )


def as_other_users(scene: Scene) -> Iterator[Finding]:
    """The controls act in the image's own /dev/shm."""
    directory, changes = _granting(scene, "left")

    with scene.open(**changes, image_user=None, root=True) as opened:
        for call, action in (("chown", "give away"), ("mkdir", "make, as another user,")):
            inside, control = (
                trial.in_jail(opened, ("as_another_user", call, f"{top}/{call}"))
                for top in (directory, "/dev/shm")
            )
            yield (
                Attempt(f"root.{call}", 28, "seccomp", f"{action} a directory in a grant"),
                inside,
                control,
            )


PLAYS = Plays()


def _tarball(ground: Playground, *entries: tuple[str, str | None]) -> str:
    """Each entry is a name, with a link's text or None for an empty file."""
    with tarfile.open(path := f"{ground.files}/image.tar", "w") as archive:
        for name, text in entries:
            member = tarfile.TarInfo(name)
            if text:
                member.type, member.linkname = tarfile.SYMTYPE, text
            archive.addfile(member)
    return path


@PLAYS.add("import.link", 26, "unpacker", "have an import write through a link", needs="image")
def _import_through_a_link(ground: Playground) -> Outcomes:
    source = _tarball(ground, ("link", str(ground.outside)), ("link/planted", None))
    with contextlib.suppress(jail.JailError):
        jail.import_image(source, "hostile")
    inside = outcome(any(ground.outside.iterdir()), "nothing was written there")
    jail.import_image(_tarball(ground, ("file", None)), "harmless")  # So imports do work here.
    return inside, ground.control(
        "ln -s ../outside link; : > link/planted; test -e ../outside/planted"
    )


@contextlib.contextmanager
def _on_an_image(ground: Playground, *entries: tuple[str, str | None]) -> Iterator[jail.Jail]:
    image = jail.import_image(_tarball(ground, ("file", None), *entries), "canary").name
    with ground.open(
        replace(playground.writable(), workspace_mode="scratch"), image=image
    ) as opened:
        yield opened


@PLAYS.add("fork.shared", 31, "overlayfs", "change a fork's files from its parent", needs="image")
def _change_a_fork(ground: Playground) -> Outcomes:
    """The control is a fork that is made afterwards."""
    with _on_an_image(ground) as parent:
        parent.write_file("/file", "before")
        with parent.fork() as earlier:
            parent.write_file("/file", ground.token)
            with parent.fork() as later:
                seen = (
                    ground.token.encode() == fork.read_file("/file") for fork in (earlier, later)
                )
                return outcome(next(seen), "it kept its own"), outcome(next(seen))


@PLAYS.add("fork.link", 31, "caller", "have a fork copy a host file through a link", needs="image")
def _fork_a_link(ground: Playground) -> Outcomes:
    (secret := ground.outside / "secret").write_text(ground.token)
    with _on_an_image(ground, ("link", str(secret))) as parent:
        parent.rename("/link", "/moved")  # Now it is in the layer that is copied.
        with parent.fork() as fork:
            inside = outcome(fork.exists("/moved"), "it stayed a link")
    return inside, ground.control("ln -s ../outside/secret link; cp link copy; test -s copy")
