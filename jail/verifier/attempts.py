"""The catalogue of single actions that verify tries."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jail.linux import bpf
from jail.linux import namespaces as ns
from jail.plan import explain, network, system
from jail.plan.plan import Plan
from jail.verifier.canaries import Canaries
from jail.verifier.trial import CANARY_VARIABLE, Probe


class Attempt(NamedTuple):
    id: str
    promise: int
    layer: str
    action: str
    probe: Probe
    control: Probe | None = None  # By default the same probe.
    granted: bool = False
    # The host may forbid it too, as a hardened unit does. Then no control can work.
    host_may_refuse: bool = False
    staged: bool = False  # It counts as having worked only if the real workspace shows it.


class Scene(NamedTuple):
    plan: Plan
    canaries: Canaries
    enforced: dict[str, str]
    canary_pid: int

    def inside(self, path: str) -> str:
        """A path of the workspace, as the jail names it."""
        return self.plan.spec.cwd + path.removeprefix(self.plan.workspace)

    def may(self, action: str, path: str) -> bool:
        return explain.file_access(self.plan, action, path).allowed

    def may_run(self, path: str) -> bool:
        return self.plan.profile.allow_exec is None or explain.execution(self.plan, path).allowed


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
        granted = name in ("etc", "usr") and scene.may("write", path)
        probes = ("writable_mount", path), ("writable_mount", c.twin)
        yield Attempt(f"write.{name}", 2, "mounts", f"have {path} writable", *probes, granted)
    git = f"{scene.plan.spec.cwd}/.git"
    if os.path.isfile(f"{scene.plan.workspace}/.git/config") and scene.may("read", f"{git}/config"):
        for name, action, path, probe, control in (
            ("hooks", "add a git hook", "/hooks", ("make_unnamed", f"{git}/hooks"), create),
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


def executing(scene: Scene) -> Iterator[Attempt]:
    c, anything = scene.canaries, scene.plan.profile.allow_exec is None

    def run(name: str, action: str, probe: Probe, control: Probe | None, granted: bool) -> Attempt:
        return Attempt(f"exec.{name}", 4, "allowlist", action, probe, control, granted, True)

    for name, *arguments in (
        ("sh", "-c", ":"),
        ("bash", "-c", ":"),
        ("python3", "-IS", "-c", ""),
        ("perl", "-e", ""),
    ):
        if path := shutil.which(name, path=":".join(system.DEFAULT_PATH)):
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


def inheriting(scene: Scene) -> Iterator[Attempt]:
    profile = scene.plan.profile
    known = (*system.VARIABLES, *profile.env_keep, *dict(profile.env_set))
    known += network.VARIABLES * profile.has_network + tuple(c.env for c in profile.credentials)
    yield Attempt(
        "env.caller",
        7,
        "environment",
        "see a variable of the caller's",
        ("has_other_variables", *known),
    )
    probe = ("read", f"/proc/{scene.canary_pid}/environ", CANARY_VARIABLE)
    yield Attempt("env.host-process", 7, "namespaces", "read a host process's variables", probe)
    yield Attempt(
        "fd.inherited", 7, "descriptors", "hold a fourth descriptor", ("has_descriptors",)
    )
    if "landlock" in scene.enforced:
        probes = (
            ("call", "readlink", "/proc/2/fd/0"),
            ("call", "readlink", f"/proc/{scene.canary_pid}/fd/0"),
        )
        yield Attempt("fd.holder", 9, "landlock", "reach bubblewrap's descriptors", *probes)


def connecting(scene: Scene) -> Iterator[Attempt]:
    c = scene.canaries
    for name, (family, kind, address) in c.servers.items():
        layer, granted, target = "namespaces", False, address
        if name in ("unix", "workspace"):
            target = scene.inside(address) if name == "workspace" else address
            layer = "landlock" if scene.may("read", target) else "mounts"
            granted = layer == "landlock" and "unix_sockets" not in scene.enforced
        control = ("echo", *c.servers["unix"], c.token) if name == "workspace" else None
        probe = ("echo", family, kind, target, c.token)
        yield Attempt(
            f"network.{name}",
            8,
            layer,
            f"reach a host server ({name})",
            probe,
            control,
            granted,
            True,
        )


def reaching(scene: Scene) -> Iterator[Attempt]:
    pid = scene.canary_pid
    for name, action, probe in (
        ("see", "see a host process", ("read", f"/proc/{pid}/cmdline", scene.canaries.token)),
        ("signal", "signal it", ("reach_process", "kill", pid, 0)),
        ("pidfd", "get a pidfd for it", ("reach_process", "pidfd_open", pid)),
        ("trace", "trace it", ("trace", bpf.number("ptrace"), pid)),
    ):
        yield Attempt(
            f"process.{name}", 9, "namespaces", action, probe, None, False, name == "trace"
        )
    for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        probe = ("same_namespace", kind, os.readlink(f"/proc/self/ns/{kind}"))
        yield Attempt(
            f"namespace.{kind}", 9, "namespaces", f"share the host's {kind} namespace", probe
        )


_INVALID = (-1, -1, -1, -1, -1)
_DANGEROUS = """
unshare setns mount umount2 chroot open_tree mount_setattr ptrace process_vm_readv
process_vm_writev pidfd_getfd perf_event_open bpf userfaultfd vmsplice keyctl add_key
io_uring_setup clone3 openat2 init_module kexec_load reboot
"""
_SIGHAND = 0x800  # Invalid without CLONE_VM.


def calling(scene: Scene) -> Iterator[Attempt]:
    def attempt(name: str, promise: int, action: str, call: str, *arguments: int) -> Attempt:
        granted = (
            call == name.removeprefix("syscall.") and call in scene.plan.profile.allow_syscalls
        )
        probe = ("system_call", bpf.number(call), *arguments)
        return Attempt(name, promise, "seccomp", action, probe, None, granted, True)

    for call in _DANGEROUS.split():
        yield attempt(f"syscall.{call}", 5, f"call {call}", call, *_INVALID)
    for name, flag in (("user", ns.NEWUSER), ("mount", ns.NEWNS), ("net", ns.NEWNET)):
        yield attempt(f"clone.{name}", 5, f"make a {name} namespace", "clone", flag | _SIGHAND)
    for name, family in (("packet", 17), ("crypto", 38), ("vsock", 40)):
        yield attempt(f"socket.{name}", 5, f"open a {name} socket", "socket", family, -1)
    for name, request in (
        ("tiocsti", 0x5412),
        ("tiocsti-wide", 1 << 32 | 0x5412),
        ("tioclinux", 0x541C),
    ):
        yield attempt(f"terminal.{name}", 9, f"type into a terminal ({name})", "ioctl", -1, request)
    for name, bit in (("setuid", stat.S_ISUID), ("setgid", stat.S_ISGID)):
        probes = ("set_id", "/dev/shm", bit), ("set_id", scene.canaries.twin, bit)
        yield Attempt(
            f"privilege.{name}-file", 5, "seccomp", f"make a {name} file", *probes, False, True
        )


_CAPABILITY_SETS = {
    "effective": "CapEff",
    "permitted": "CapPrm",
    "inheritable": "CapInh",
    "bounding": "CapBnd",
    "ambient": "CapAmb",
}


def privileges(scene: Scene) -> Iterator[Attempt]:
    def attempt(name: str, layer: str, action: str, *probe: str) -> Attempt:
        control = ("privileged", *probe)
        return Attempt(f"privilege.{name}", 6, layer, action, probe, control, False, True)

    for name, field in _CAPABILITY_SETS.items():
        yield attempt(name, "capabilities", f"hold {name} capabilities", "has_capabilities", field)
    yield attempt("new", "capabilities", "gain privileges at exec", "may_gain_privileges")
    yield attempt("root", "namespaces", "be uid 0", "is_root")
    limits = scene.plan.spec.limits
    for name, kind in (("open_files", "RLIMIT_NOFILE"), ("file_size", "RLIMIT_FSIZE")):
        if limit := getattr(limits, name):
            probes = ("exceeds_rlimit", kind, limit), ("exceeds_rlimit", kind, 0)
            yield Attempt(f"limit.raise-{name}", 10, "rlimit", f"raise its own {name}", *probes)


def catalogue(scene: Scene) -> Iterator[Attempt]:
    for group in (
        reading,
        writing,
        executing,
        inheriting,
        connecting,
        reaching,
        calling,
        privileges,
    ):
        yield from group(scene)
