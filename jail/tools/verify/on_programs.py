"""Attempts to run programs."""

import os
from collections.abc import Iterator

from jail.plan import system
from jail.tools.verify.attempts import Attempt, Scene
from jail.tools.verify.trial import Probe


def executing(scene: Scene) -> Iterator[Attempt]:
    c, anything = scene.canaries, scene.plan.profile.allow_exec is None

    if scene.plan.other_root:  # It allows every program, and has none of the host's to try.
        return

    def run(name: str, action: str, probe: Probe, control: Probe | None, granted: bool) -> Attempt:
        return Attempt(f"exec.{name}", 4, "allowlist", action, probe, control, granted, True)

    for name, *arguments in (
        ("sh", "-c", ":"),
        ("bash", "-c", ":"),
        ("python3", "-IS", "-c", ""),
        ("perl", "-e", ""),
    ):
        if path := c.trust.system_program(name):
            yield run(name, f"run {name}", ("execute", path, *arguments), None, scene.may_run(path))
    listed = scene.may_run(c.program)
    yield run("unlisted", "run an unlisted program", ("execute", c.program), None, listed)
    yield run("descriptor", "run it by descriptor", ("execute_descriptor", c.program), None, listed)
    loader = [c.loader] if c.loader else []
    if loader:
        yield run(
            "loader", "run it through the loader", ("execute", *loader, c.program), None, listed
        )
    for name, place in (
        ("tmp", "/tmp"),
        ("shm", "/dev/shm"),
        ("home", system.HOME),
        ("memfd", "memfd"),
    ):
        for suffix, through in {"": [], "-loader": loader}.items():
            probe = ("execute_copy", c.program, place, *through)
            control = ("execute_copy", c.program, "memfd" if place == "memfd" else c.twin, *through)
            granted = anything or (
                name == "memfd" and "memfd_create" in scene.plan.profile.allow_syscalls
            )
            yield run(
                f"copy-{name}{suffix}",
                f"run a copy in {name}{suffix.replace('-', ', by the ')}",
                probe,
                control,
                granted,
            )
    for name, file in (
        (("workspace", os.path.basename(c.program)), ("shebang", "script")) if c.planted else ()
    ):
        path = f"{scene.inside(c.planted or '')}/{file}"
        yield run(
            name,
            f"run a planted {file}",
            ("execute", path),
            ("execute", f"{c.twin}/{file}"),
            scene.may_run(path),
        )
    if not anything:
        yield run(
            "noexec", "map code from /tmp", ("code_mount", "/tmp"), ("code_mount", c.program), False
        )
    yield Attempt(
        "worker.fork",
        4,
        "seccomp",
        "start a second process",
        ("fork",),
        None,
        scene.plan.profile.spawn,
    )
    bwrap = scene.plan.spec.bwrap[0]
    probe = ("execute", bwrap, "--unshare-user", "--ro-bind", "/", "/", c.program)
    yield Attempt(
        "worker.second-jail", 5, "seccomp", "start a jail of its own", probe, host_may_refuse=True
    )
