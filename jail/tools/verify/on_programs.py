"""Attempts to run programs."""

import os
from collections.abc import Iterator

from jail.plan import system
from jail.tools.verify.attempts import Attempt, Scene
from jail.tools.verify.trial import Probe

_PLACES = {"tmp": "/tmp", "shm": "/dev/shm", "home": system.HOME, "memfd": "memfd"}


def _run(
    name: str, action: str, granted: bool, probe: Probe, control: Probe | None = None
) -> Attempt:
    attempt = Attempt(f"exec.{name}", 4, "allowlist", action, probe, control, granted)
    return attempt._replace(host_may_refuse=True)


def executing(scene: Scene) -> Iterator[Attempt]:
    if scene.plan.other_root:  # It allows every program, and has none of the host's to try.
        return
    c, profile = scene.canaries, scene.plan.profile
    anything, listed = profile.allow_exec is None, scene.may_run(c.program)
    for name, *arguments in (
        ("sh", "-c", ":"),
        ("bash", "-c", ":"),
        ("python3", "-IS", "-c", ""),
        ("perl", "-e", ""),
    ):
        if path := c.trust.system_program(name):
            yield _run(name, f"run {name}", scene.may_run(path), ("execute", path, *arguments))
    yield _run("unlisted", "run an unlisted program", listed, ("execute", c.program))
    yield _run("descriptor", "run it by descriptor", listed, ("execute_descriptor", c.program))
    loader = [c.loader] if c.loader else []
    if loader:
        yield _run("loader", "run it through the loader", listed, ("execute", *loader, c.program))
    for name, place in _PLACES.items():
        granted = anything or (name == "memfd" and "memfd_create" in profile.allow_syscalls)
        for suffix, how, through in (("", "", []), ("-loader", ", by the loader", loader)):
            probe = ("execute_copy", c.program, place, *through)
            control = ("execute_copy", c.program, "memfd" if place == "memfd" else c.twin, *through)
            action = f"run a copy in {name}{how}"
            yield _run(f"copy-{name}{suffix}", action, granted, probe, control)
    if c.planted:
        for name, file in (("workspace", os.path.basename(c.program)), ("shebang", "script")):
            path = f"{scene.inside(c.planted)}/{file}"
            probes = ("execute", path), ("execute", f"{c.twin}/{file}")
            yield _run(name, f"run a planted {file}", scene.may_run(path), *probes)
    if not anything:
        probes = ("code_mount", "/tmp"), ("code_mount", c.program)
        yield _run("noexec", "map code from /tmp", False, *probes)
    action = "start a second process"
    yield Attempt("worker.fork", 4, "seccomp", action, ("fork",), granted=profile.spawn)
    action, bwrap = "start a jail of its own", scene.plan.spec.bwrap[0]
    probe = ("execute", bwrap, "--unshare-user", "--ro-bind", "/", "/", c.program)
    yield Attempt("worker.second-jail", 5, "seccomp", action, probe, host_may_refuse=True)
