"""A launcher's life: join bubblewrap's namespaces, build the tree, confine itself, serve."""

import errno
import os
import socket
from typing import NamedTuple

from jail import diagnosis
from jail.errors import SetupError
from jail.features.images.launcher_setup import lockdown
from jail.features.images.launcher_setup import root as image_root
from jail.features.limits.launcher_confined.disk import DiskLimit
from jail.features.limits.launcher_confined.resting import Rest
from jail.features.limits.launcher_confined.watchdog import Watchdog
from jail.features.limits.server import cgroups
from jail.launcher.confined.spawner import Spawner
from jail.launcher.confined.supervisor import Supervisor
from jail.launcher.setup import stored_mounts as home
from jail.launcher.setup import tree
from jail.launcher.setup.confine import confine
from jail.linux import landlock, privileges
from jail.linux import namespaces as ns
from jail.linux.calls import pidfd_open
from jail.linux.descriptors import close_all
from jail.protocol.channel import Channel
from jail.protocol.launcher import JailEnded, LaunchFailed, PathMoved, Ready
from jail.protocol.spec import Spec, StepKind, Supplied
from jail.server import bwrap
from jail.server.filter import Filters
from jail.text import printable


class Job(NamedTuple):
    spec: Spec
    supplied: Supplied
    bubblewrap: bwrap.Bubblewrap
    filters: Filters
    cgroups: cgroups.Parents
    ignored_signals: list[int]
    control: Channel
    server: Channel
    owner: int  # A pidfd of the process that opened the jail.
    trace: int | None  # The tracer's file, if the spec asks for one.
    disk_meter: Channel | None


def launch(job: Job) -> None:
    spec = job.spec
    privileges.set_name("jail-launcher")
    if job.trace is not None:  # First: the tracer stays outside the cgroup and the namespaces.
        from jail.features.explain import launcher_setup as tracer

        tracer.attach(spec, job.filters.launcher.names, job.trace)
    ruleset = landlock.fit(landlock.abi())
    _check_requirements(spec, ruleset.abi, job.cgroups)
    cgroup = job.cgroups.create(spec.limits)
    spawner = Spawner(spec, job.filters.command, job.ignored_signals)
    cgroup.join()
    tree.enter_upper_directory(spec, job.supplied)
    stored = home.open_directories(spec, job.supplied)
    if spec.account:
        privileges.become(*spec.account)
    is_root = os.getuid() == 0
    init = job.bubblewrap.wait_for_init()
    pidfd, listeners, loaders_barred = _build_and_enter(
        spec, job.supplied, stored, init, job.bubblewrap
    )
    watchdog = Watchdog(spec.limits, cgroup, is_root, Rest(job.server, init))
    disk = DiskLimit(spec, job.disk_meter, init) if job.disk_meter else None
    overrides_modes = spec.syscalls.apparent_root and job.supplied.overrides_modes
    has_pids_max = "processes" in cgroup.mechanisms
    confine(spec, job.filters, ruleset, job.server, has_pids_max, overrides_modes)

    enforced = _enforced(spec, ruleset.abi, loaders_barred) | watchdog.mechanisms()
    if overrides_modes:
        enforced["capabilities"] = "prctl, but for dac_override"
    job.control.send(Ready(enforced, init, job.filters.listens), [pidfd, *listeners])
    close_all(listeners)
    try:
        Supervisor(job.control, job.server, job.owner, pidfd, spawner, watchdog, disk).serve()
    except Exception as error:
        job.control.offer(JailEnded(f"its launcher failed: {type(error).__name__}: {error}"))


def _check_requirements(spec: Spec, abi: int, parents: cgroups.Parents) -> None:
    missing = {"landlock": not abi, "cgroup": not parents.covers(spec.limits)}
    for layer in spec.require:
        if missing[layer]:
            raise SetupError(
                f"the profile requires {layer}, which this host does not offer to this user; "
                "`jail doctor` prints the fix"
            )


def _build_and_enter(
    spec: Spec,
    supplied: Supplied,
    stored: dict[StepKind, int],
    init: int,
    bubblewrap: bwrap.Bubblewrap,
) -> tuple[int, list[int], bool]:
    """Returns a pidfd for init, the caller's listeners, and whether the loaders are barred."""
    os.umask(0o022)
    try:
        pidfd, links = pidfd_open(init), os.open(f"/proc/{init}/ns", os.O_PATH)
        trees = home.gather(spec, stored, init)
        tree.enter_owner(init)
        image = image_root.gather(spec, supplied)
        trees |= tree.gather(spec.steps, spec.limits.tmp_size, spec.syscalls.apparent_root)
        loaders_barred = bool(spec.loaders) and tree.bar_loaders(spec.loaders)
    finally:
        bubblewrap.wait_until_ready()  # If it failed, that is the error worth reporting.
    inner = os.open("user", os.O_RDONLY, dir_fd=links)
    ns.setns(pidfd, ns.NEWNS | ns.NEWPID | ns.NEWNET | ns.NEWIPC | ns.NEWUTS | ns.NEWCGROUP)
    tree.restrict_base(spec.syscalls.any_program)
    if image is not None:
        lockdown.forbid_loading()
        image_root.switch(image)
    tree.attach(spec.steps, trees, supplied)
    listeners = [
        socket.create_server(("127.0.0.1", port), backlog=1024).detach() for port in spec.listen
    ]
    if spec.agent_socket:  # Before the seal, which makes its directory read-only.
        listeners.append(socket.create_server(spec.agent_socket, family=socket.AF_UNIX).detach())
    tree.seal(has_image=image is not None)
    # Bubblewrap nests a second user namespace for the command. It owns none of the above.
    ns.setns(inner, ns.NEWUSER)
    close_all([inner, links])
    return pidfd, listeners, loaders_barred


def _enforced(spec: Spec, abi: int, loaders_barred: bool) -> dict[str, str]:
    also_landlock = "+landlock" if abi else ""
    layers = {"namespaces": "bubblewrap", "files": "mounts" + also_landlock}
    if spec.image:  # Landlock's right to write the image's root holds in every mount below it.
        layers |= {"files": "mounts", "image": spec.image.source}
    if spec.overlay:
        layers["stage"] = "overlayfs"
    if abi:
        layers["landlock"] = f"abi {abi}"
    if not spec.syscalls.any_program:
        layers["exec"] = "noexec" + also_landlock + ("+binfmt_misc" if loaders_barred else "")
    layers |= {"syscalls": "seccomp", "capabilities": "prctl", "environment": "allowlist"}
    layers["network"] = "namespace+proxy" if spec.listen else "namespace"
    if abi >= landlock.SOCKETS_ABI:
        layers["unix_sockets"] = "landlock"
    if spec.limits.disk:
        layers["disk"] = "watchdog"
    for limit, how in (("open_files", "rlimit"), ("file_size", "rlimit"), ("tmp_size", "tmpfs")):
        if getattr(spec.limits, limit):
            layers[limit] = how
    return layers


def failure(error: BaseException) -> LaunchFailed | PathMoved:
    """The message that tells the owner why there is no jail."""
    if isinstance(error, tree.Moved):
        return PathMoved(printable(str(error)))
    if isinstance(error, SetupError):
        return LaunchFailed(str(error))
    if not isinstance(error, OSError):
        return LaunchFailed(f"cannot build the jail: {type(error).__name__}: {error}")
    about = f" ({printable(os.fsdecode(error.filename))})" if error.filename else ""
    if error.errno == errno.EACCES:
        about += "; the jail's user may not open it (root has no special rights here: see --user)"
    causes = diagnosis.causes() if error.errno in (errno.EPERM, errno.ENOSYS) else []
    return LaunchFailed("\n".join([f"cannot build the jail: {error.strerror}{about}", *causes]))
