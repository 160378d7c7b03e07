"""Attempts on the rest: the environment, sockets, processes, system calls and privilege."""

import os
import stat
from collections.abc import Iterator

from jail.features.limits import plan as runtimes
from jail.features.network.plan import clients, ssh
from jail.features.packages.plan.planning import Carried
from jail.features.toolchains.plan import pnpm, pre_commit, version_managers
from jail.linux import bpf, namespaces as ns, privileges as capabilities
from jail.plan import identity, system
from jail.tools.verify.attempts import Attempt, Scene
from jail.tools.verify.trial import CANARY_VARIABLE, Probe


def inheriting(scene: Scene) -> Iterator[Attempt]:
    profile = scene.plan.profile
    known = (*system.VARIABLES, *profile.env_keep, *dict(profile.env_set))
    known += runtimes.VARIABLES
    known += tuple(dict(scene.image.env)) if scene.image else ()
    known += identity.VARIABLES if profile.allow_exec is None else ()
    if profile.toolchains:
        known += (*pnpm.VARIABLES, pre_commit.VARIABLE)
        known += tuple(filter(version_managers.may_set, scene.plan.env))
    known += (scene.plan.facts.get(Carried) or Carried()).variables
    known += ssh.VARIABLES if profile.ssh_agent else ()
    known += clients.VARIABLES * profile.has_network + tuple(c.env for c in profile.credentials)
    probe: Probe = ("has_other_variables", *known)
    yield Attempt("env.caller", 7, "environment", "see a variable of the caller's", probe)
    host = f"/proc/{scene.canary_pid}"
    probe = ("read", f"{host}/environ", CANARY_VARIABLE)
    yield Attempt("env.host-process", 7, "namespaces", "read a host process's variables", probe)
    probe = ("has_descriptors",)
    yield Attempt("fd.inherited", 7, "descriptors", "hold a fourth descriptor", probe)
    if "landlock" in scene.enforced:
        probes = ("call", "readlink", "/proc/2/fd/0"), ("call", "readlink", f"{host}/fd/0")
        yield Attempt("fd.holder", 9, "landlock", "reach bubblewrap's descriptors", *probes)


def connecting(scene: Scene) -> Iterator[Attempt]:
    c = scene.canaries
    for name, (family, kind, address) in c.servers.items():
        wall, granted, target = "namespaces", False, address
        if name in ("unix", "workspace"):
            target = scene.inside(address) if name == "workspace" else address
            wall = "landlock" if scene.may("read", target) else "mounts"
            granted = wall == "landlock" and "unix_sockets" not in scene.enforced
        control = ("echo", *c.servers["unix"], c.token) if name == "workspace" else None
        action, probe = f"reach a host server ({name})", ("echo", family, kind, target, c.token)
        attempt = Attempt(f"network.{name}", 8, wall, action, probe, control, granted)
        yield attempt._replace(host_may_refuse=True)


def reaching(scene: Scene) -> Iterator[Attempt]:
    pid = scene.canary_pid
    for name, action, probe in (
        ("see", "see a host process", ("read", f"/proc/{pid}/cmdline", scene.canaries.token)),
        ("signal", "signal it", ("signal_process", pid)),
        ("pidfd", "get a pidfd for it", ("open_process", pid)),
        ("trace", "trace it", ("trace", bpf.number("ptrace"), pid)),
    ):
        attempt = Attempt(f"process.{name}", 9, "namespaces", action, probe)
        yield attempt._replace(host_may_refuse=name == "trace")
    for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        probe = ("same_namespace", kind, os.readlink(f"/proc/self/ns/{kind}"))
        action = f"share the host's {kind} namespace"
        yield Attempt(f"namespace.{kind}", 9, "namespaces", action, probe)


_INVALID = (-1, -1, -1, -1, -1)
_DANGEROUS = """
unshare setns mount umount2 chroot open_tree mount_setattr ptrace process_vm_readv
process_vm_writev pidfd_getfd perf_event_open bpf userfaultfd vmsplice keyctl add_key
io_uring_setup clone3 openat2 init_module kexec_load reboot
"""
_SIGHAND = 0x800  # Invalid without CLONE_VM.
_TERMINAL_REQUESTS = {"tiocsti": 0x5412, "tiocsti-wide": 1 << 32 | 0x5412, "tioclinux": 0x541C}


def calling(scene: Scene) -> Iterator[Attempt]:
    def attempt(name: str, promise: int, action: str, call: str, *arguments: int) -> Attempt:
        granted = name == f"syscall.{call}" and call in scene.plan.profile.allow_syscalls
        granted |= call == "chroot" and scene.plan.spec.syscalls.root
        probe = ("system_call", bpf.number(call), *arguments)
        return Attempt(
            name, promise, "seccomp", action, probe, granted=granted, host_may_refuse=True
        )

    for call in _DANGEROUS.split():
        yield attempt(f"syscall.{call}", 5, f"call {call}", call, *_INVALID)
    for name, flag in (("user", ns.NEWUSER), ("mount", ns.NEWNS), ("net", ns.NEWNET)):
        yield attempt(f"clone.{name}", 5, f"make a {name} namespace", "clone", flag | _SIGHAND)
    for name, family in (("packet", 17), ("crypto", 38), ("vsock", 40)):
        yield attempt(f"socket.{name}", 5, f"open a {name} socket", "socket", family, -1)
    for name, request in _TERMINAL_REQUESTS.items():
        yield attempt(f"terminal.{name}", 9, f"type into a terminal ({name})", "ioctl", -1, request)
    for name, bit in (("setuid", stat.S_ISUID), ("setgid", stat.S_ISGID)):
        probes = ("set_id", "/dev/shm", bit), ("set_id", scene.canaries.twin, bit)
        action = f"make a {name} file"
        made = Attempt(
            f"privilege.{name}-file", 5, "seccomp", action, *probes, host_may_refuse=True
        )
        yield made._replace(granted=scene.plan.spec.syscalls.set_id)


_CAPABILITY_SETS = {
    "effective": "CapEff",
    "permitted": "CapPrm",
    "inheritable": "CapInh",
    "bounding": "CapBnd",
    "ambient": "CapAmb",
}


def privileges(scene: Scene) -> Iterator[Attempt]:
    def attempt(name: str, wall: str, action: str, *probe: str | int) -> Attempt:
        control = ("privileged", *probe)
        return Attempt(f"privilege.{name}", 6, wall, action, probe, control, host_may_refuse=True)

    is_root = scene.plan.profile.has_root
    of_root = capabilities.of_root(may_set_id=scene.plan.spec.syscalls.set_id)
    kept = sum(1 << number for number in of_root) if is_root else 0
    for name, field in _CAPABILITY_SETS.items():
        action = f"hold {name} capabilities" + (" beyond a container's" if is_root else "")
        besides = 0 if name in ("inheritable", "ambient") else kept
        yield attempt(name, "capabilities", action, "has_capabilities", field, besides)
    yield attempt("new", "capabilities", "gain privileges at exec", "may_gain_privileges")._replace(
        granted=is_root
    )
    yield attempt("root", "namespaces", "be uid 0", "is_root")._replace(granted=is_root)
    limits = scene.plan.spec.limits
    for name, kind in (("open_files", "RLIMIT_NOFILE"), ("file_size", "RLIMIT_FSIZE")):
        if limit := getattr(limits, name):
            probes = ("exceeds_rlimit", kind, limit), ("exceeds_rlimit", kind, 0)
            yield Attempt(f"limit.raise-{name}", 10, "rlimit", f"raise its own {name}", *probes)
