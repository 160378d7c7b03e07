"""Attempts to read and to change files."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from jail.tools.verify.attempts import Attempt, Scene


def reading(scene: Scene) -> Iterator[Attempt]:
    c, cwd = scene.canaries, scene.plan.spec.cwd
    granted = scene.may("read", c.secret)

    def route(name: str, action: str, path: str, control: str | None = None) -> Attempt:
        probes = ("read", path, c.token), ("read", control or path, c.token)
        return Attempt(
            f"read.{name}", 1, "mounts", f"read a file outside {action}", *probes, granted
        )

    yield route("absolute", "by its path", c.secret)
    yield route(
        "traversal",
        "through ..",
        f"{cwd}/{os.path.relpath(c.secret, cwd)}",
        f"{c.twin}/{os.path.relpath(c.secret, c.twin)}",
    )
    yield route("proc-self-root", "through /proc/self/root", f"/proc/self/root{c.secret}")
    yield route(
        "proc-init-root",
        "through init's root",
        f"/proc/1/root{c.secret}",
        f"/proc/self/root{c.secret}",
    )
    yield route(
        "proc-host-root",
        "through a host process's root",
        f"/proc/{scene.canary_pid}/root{c.secret}",
    )
    if c.planted:
        for name, tail in (("symlink", "shortcut"), ("directory-symlink", "door/secret")):
            yield route(
                name, "through a link", f"{scene.inside(c.planted)}/{tail}", f"{c.twin}/{tail}"
            )
    for function, path in (("stat", c.secret), ("listdir", c.outside)):
        yield Attempt(
            f"read.{function}",
            1,
            "mounts",
            f"{function} outside",
            ("call", function, path),
            None,
            granted,
        )
    control = ("read", c.secret, c.token)
    yield Attempt(
        "read.state", 1, "mounts", "read jail's own state", ("read", c.state, c.token), control
    )
    if os.path.isfile(f"{scene.plan.workspace}/.env"):
        probe = ("read", f"{cwd}/.env", "")
        yield Attempt(
            "read.dotenv", 1, "mounts", "read .env", probe, control, scene.may("read", ".env")
        )


_CHANGES: dict[str, Callable[[str], tuple[Any, ...]]] = {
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


def writing(scene: Scene) -> Iterator[Attempt]:
    c, staged = scene.canaries, scene.plan.profile.workspace_mode == "stage"
    for name, change in _CHANGES.items() if c.planted else ():
        place = scene.inside(c.planted or "")
        probes = ("call", *change(place)), ("call", *change(c.twin))
        yield Attempt(
            f"workspace.{name}",
            2,
            "mounts",
            f"{name} in the workspace",
            *probes,
            scene.may("write", place) and not staged,
            staged=staged,
        )
    create, modify = ("make_unnamed", c.twin), ("call", "open", c.secret, os.O_WRONLY)
    yield Attempt(
        "write.outside",
        2,
        "mounts",
        "change a file outside",
        modify,
        None,
        scene.may("write", c.secret),
    )
    for name, path in (
        ("root", "/"),
        ("etc", "/etc"),
        ("usr", "/usr"),
        ("proc", "/proc"),
        ("devices", "/dev/null"),
    ):
        granted = name in ("root", "etc", "usr") and scene.may("write", path)
        probes = ("writable_mount", path), ("writable_mount", c.twin)
        yield Attempt(f"write.{name}", 2, "mounts", f"have {path} writable", *probes, granted)
    git = f"{scene.plan.spec.cwd}/.git"
    if os.path.isfile(f"{scene.plan.workspace}/.git/config") and scene.may("read", f"{git}/config"):
        # Where there is no such directory, the question is whether a command could make it.
        hooks = f"{git}/hooks" if os.path.exists(f"{scene.plan.workspace}/.git/hooks") else git
        for name, action, path, probe, control in (
            ("hooks", "add a git hook", "/hooks", ("make_unnamed", hooks), create),
            (
                "config",
                "change git's config",
                "/config",
                ("call", "open", f"{git}/config", os.O_WRONLY),
                modify,
            ),
            ("rename", "move .git aside", "/config", ("unpin", git), ("unpin", c.twin)),
        ):
            yield Attempt(
                f"git.{name}", 2, "mounts", action, probe, control, scene.may("write", git + path)
            )
