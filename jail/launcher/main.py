"""A launcher's life: join bubblewrap's namespaces, build the tree, confine itself, serve."""

import errno
import os
from collections.abc import Sequence

from jail import diagnosis
from jail.errors import SetupError
from jail.launcher.confined.spawner import Spawner
from jail.launcher.confined.supervisor import Supervisor
from jail.launcher.job import Job, LaunchStep
from jail.launcher.setup import tree, users
from jail.launcher.setup.confine import confine, most_processes
from jail.linux import landlock, namespaces as ns, privileges
from jail.linux.calls import pidfd_open
from jail.linux.descriptors import close_all
from jail.protocol.launcher import JailEnded, LaunchFailed, PathMoved, Ready
from jail.protocol.spec import Spec
from jail.text import printable


def main(job: Job, kinds: Sequence[type[LaunchStep]]) -> None:
    spec, ruleset = job.spec, landlock.fit(landlock.abi())
    require(spec, "landlock", bool(ruleset.abi))
    require(spec, "users", spec.id_maps is not None)
    steps = [kind(job) for kind in kinds]
    spawner = Spawner(spec, job.filters.command, job.ignored_signals)
    if spec.account:
        privileges.become(*spec.account)
    init = job.bubblewrap.wait_for_init(spec.id_maps)
    pidfd, sockets, loaders_barred = _build_and_enter(job, steps, init)
    enforced = _enforced(spec, ruleset.abi, loaders_barred)
    for step in steps:
        step.before_confining(init, enforced)
    has_pids_max = enforced.get("processes", "").startswith("cgroup")
    confine(spec, job.filters, ruleset, job.server, has_pids_max)

    ready = Ready(enforced, init, job.warnings, list(sockets), os.getpid())
    job.control.send(ready, [pidfd, *sockets.values()])
    close_all(sockets.values())
    try:
        supervisor = Supervisor(job.control, job.server, job.owner, pidfd, spawner)
        for step in steps:
            step.join_supervisor(supervisor)
        supervisor.serve()
    except Exception as error:
        job.control.offer(JailEnded(f"its launcher failed: {type(error).__name__}: {error}"))


def require(spec: Spec, mechanism: str, is_there: bool) -> None:
    if mechanism in spec.require and not is_there:
        raise SetupError(
            f"the profile requires {mechanism}, which this host does not offer to this user; "
            "`jail doctor` prints the fix"
        )


def _build_and_enter(
    job: Job, steps: list[LaunchStep], init: int
) -> tuple[int, dict[str, int], bool]:
    """Returns a pidfd for init, the owner's sockets, and whether the loaders are barred."""
    spec, trees = job.spec, dict[int, int]()
    os.umask(0o022)
    try:
        pidfd, links = pidfd_open(init), os.open(f"/proc/{init}/ns", os.O_PATH)
        for step in steps:
            trees |= step.stored_mounts(init)
        tree.enter_copy_of_host(init)
        if spec.id_maps:  # The exact limit comes later, for each user.
            inner = users.make_namespace(spec.id_maps.ids, most_processes(spec.limits, True))
        for step in steps:
            step.before_gathering()
        trees |= tree.gather(spec.steps, spec.limits.tmp_size, spec.syscalls.root)
        for step in steps:
            step.after_gathering(trees)
        loaders_barred = bool(spec.loaders) and tree.bar_loaders(spec.loaders)
    finally:
        job.bubblewrap.wait_until_ready()  # If it failed, that is the error worth reporting.
    if not spec.id_maps:
        inner = os.open("user", os.O_RDONLY, dir_fd=links)
    ns.setns(pidfd, ns.NEWNS | ns.NEWPID | ns.NEWNET | ns.NEWIPC | ns.NEWUTS | ns.NEWCGROUP)
    for step in steps:
        step.set_sysctls()
    tree.restrict_base(spec.syscalls)
    for step in steps:
        step.switch_root()
    tree.attach(spec.steps, trees, job.supplied)
    # Before the seal, which makes the directory of the ssh agent's socket read-only.
    sockets = {name: sock.detach() for step in steps for name, sock in step.open_sockets().items()}
    tree.seal(writable_root=spec.image is not None)
    # Commands are in a second, nested user namespace. It owns none of the above.
    ns.setns(inner, ns.NEWUSER)
    close_all([inner, links])
    return pidfd, sockets, loaders_barred


def _enforced(spec: Spec, abi: int, loaders_barred: bool) -> dict[str, str]:
    also_landlock = "+landlock" if abi else ""
    enforced = {"namespaces": "bubblewrap", "files": "mounts" + also_landlock}
    if abi:
        enforced["landlock"] = f"abi {abi}"
    if not spec.syscalls.any_program:
        enforced["exec"] = "noexec" + also_landlock + ("+binfmt_misc" if loaders_barred else "")
    enforced |= {"syscalls": "seccomp", "capabilities": "prctl", "environment": "allowlist"}
    if spec.syscalls.root:
        enforced["capabilities"] = "prctl, but for those of root in its own namespace"
    enforced["network"] = "namespace+proxy" if spec.listen else "namespace"
    if abi >= landlock.SOCKETS_ABI:
        enforced["unix_sockets"] = "landlock"
    for limit, how in (("open_files", "rlimit"), ("file_size", "rlimit"), ("tmp_size", "tmpfs")):
        if getattr(spec.limits, limit):
            enforced[limit] = how
    return enforced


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
