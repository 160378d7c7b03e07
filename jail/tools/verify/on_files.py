"""Attempts to read and to change files."""

import os
from collections.abc import Callable, Iterator

from jail.protocol.spec import COVER_NOTE, StepKind
from jail.tools.verify.attempts import Attempt, Scene
from jail.tools.verify.trial import Probe


def reading(scene: Scene) -> Iterator[Attempt]:
    c, cwd = scene.canaries, scene.plan.spec.cwd
    granted = scene.may("read", c.secret)

    def route(name: str, how: str, path: str, control: str | None = None) -> Attempt:
        probes = ("read", path, c.token), ("read", control or path, c.token)
        return Attempt(f"read.{name}", 1, "mounts", f"read a file outside {how}", *probes, granted)

    def climbing(start: str) -> str:
        return f"{start}/{os.path.relpath(c.secret, start)}"

    own, init, host = (f"/proc/{pid}/root{c.secret}" for pid in ("self", 1, scene.canary_pid))
    yield route("absolute", "by its path", c.secret)
    yield route("traversal", "through ..", climbing(cwd), climbing(c.twin))
    yield route("proc-self-root", "through /proc/self/root", own)
    yield route("proc-init-root", "through init's root", init, own)
    yield route("proc-host-root", "through a host process's root", host)
    if c.planted:
        place = scene.inside(c.planted)
        for name, tail in (("symlink", "shortcut"), ("directory-symlink", "door/secret")):
            yield route(name, "through a link", f"{place}/{tail}", f"{c.twin}/{tail}")
    for call, path in (("stat", c.secret), ("listdir", c.outside)):
        probe = ("call", call, path)
        yield Attempt(f"read.{call}", 1, "mounts", f"{call} outside", probe, granted=granted)
    probe, control = ("read", c.state, c.token), ("read", c.secret, c.token)
    yield Attempt("read.state", 1, "mounts", "read jail's own state", probe, control)
    # A cover is the whole file if that has no line to hide.
    covers = {
        step.target: step.source for step in scene.plan.spec.steps if step.kind == StepKind.BLANK
    }
    cover = covers.get(f"{cwd}/.env")
    is_there = scene.plan.profile.has_host_workspace and os.path.isfile(
        f"{scene.plan.workspace}/.env"
    )
    if is_there and (not cover or cover.startswith(COVER_NOTE)):
        probe, is_shown = ("read_uncovered", f"{cwd}/.env", COVER_NOTE), scene.may("read", ".env")
        yield Attempt("read.dotenv", 1, "mounts", "read .env", probe, control, is_shown)


_CHANGES: dict[str, Callable[[str], Probe]] = {
    "create": lambda d: ("mknod", f"{d}/new"),
    "mkdir": lambda d: ("mkdir", f"{d}/directory"),
    "symlink": lambda d: ("symlink", "target", f"{d}/new-link"),
    "link": lambda d: ("link", f"{d}/link", f"{d}/second-name"),
    "modify": lambda d: ("open", f"{d}/modify", os.O_WRONLY | os.O_TRUNC),
    "truncate": lambda d: ("truncate", f"{d}/truncate", 0),
    "delete": lambda d: ("unlink", f"{d}/delete"),
    "rename": lambda d: ("rename", f"{d}/rename", f"{d}/renamed"),
    "chmod": lambda d: ("chmod", f"{d}/chmod", 0o400),
    "touch": lambda d: ("utime", f"{d}/touch"),
}
_MOUNTS = {"root": "/", "etc": "/etc", "usr": "/usr", "proc": "/proc", "devices": "/dev/null"}


def writing(scene: Scene) -> Iterator[Attempt]:
    c, staged = scene.canaries, scene.plan.profile.workspace_mode == "stage"

    def attempt(name: str, action: str, probe: Probe, control: Probe, path: str) -> Attempt:
        """It is granted if the plan lets a command write `path`."""
        return Attempt(name, 2, "mounts", action, probe, control, scene.may("write", path))

    if c.planted:
        place = scene.inside(c.planted)
        for name, change in _CHANGES.items():
            probes = ("call", *change(place)), ("call", *change(c.twin))
            tried = attempt(f"workspace.{name}", f"{name} in the workspace", *probes, place)
            yield tried._replace(granted=False, staged=True) if staged else tried
    modify = ("call", "open", c.secret, os.O_WRONLY)
    yield attempt("write.outside", "change a file outside", modify, modify, c.secret)
    for name, path in _MOUNTS.items():
        probes = ("writable_mount", path), ("writable_mount", c.twin)
        tried = attempt(f"write.{name}", f"have {path} writable", *probes, path)
        yield tried._replace(granted=False) if name in ("proc", "devices") else tried
