"""The irreversible steps. Every command inherits all of them."""

import os
import resource
from typing import NamedTuple

from jail.linux import landlock, privileges, seccomp
from jail.linux.descriptors import closing
from jail.linux.rlimits import lower
from jail.protocol.channel import Channel
from jail.protocol.launcher import SeccompListener
from jail.protocol.spec import Limits, Spec

_OURS = 3  # The launcher, init and the holder count against RLIMIT_NPROC.


class Filter(NamedTuple):
    program: bytes
    names: dict[int, str]  # Of the calls that it may report.


class Filters(NamedTuple):
    launcher: Filter
    listens: bool
    command: bytes | None  # Stacked on in each command, where the launcher could not bear it.


def confine(
    spec: Spec,
    filters: Filters,
    ruleset: landlock.Ruleset,
    server: Channel,
    has_pids_max: bool,
) -> None:
    """Call inside the jail's namespaces and cgroup. Any failure raises, and nothing is run."""
    # Inside the user namespace, so that RLIMIT_NPROC counts this jail's processes alone.
    _set_rlimits(spec.limits, has_pids_max)
    of_root = privileges.of_root(may_set_id=spec.syscalls.set_id)
    if spec.syscalls.root:  # sudo needs set-id programs, which work only in the image's own mount.
        privileges.bound_capabilities(of_root)
        if spec.id_maps:
            os.setgroups([0])
    else:
        privileges.drop_capabilities()
        # Landlock and seccomp demand this of a process without CAP_SYS_ADMIN.
        privileges.forbid_new_privileges()
    # After the last change of credentials, each of which can reset it.
    privileges.hide_memory()
    if ruleset.abi:
        landlock.restrict_self(ruleset, spec.landlock)
    # Last, as it refuses calls that the steps above need.
    if filters.listens:
        with closing(seccomp.listen(filters.launcher.program)) as listener:
            server.send(SeccompListener(), [listener])
    else:
        seccomp.load(filters.launcher.program)
    if spec.syscalls.root:
        privileges.keep_capabilities(of_root, to_inspect=True)


def most_processes(limits: Limits, has_pids_max: bool) -> int | None:
    """With a cgroup, one more leaves the refusal to that, which counts it for the report."""
    return limits.processes and limits.processes + _OURS + has_pids_max


def _set_rlimits(limits: Limits, has_pids_max: bool) -> None:
    lower(resource.RLIMIT_CORE, 0)
    lower(resource.RLIMIT_FSIZE, limits.file_size)
    lower(resource.RLIMIT_NPROC, most_processes(limits, has_pids_max))
    if not limits.has_few_open_files:
        lower(resource.RLIMIT_NOFILE, limits.open_files)
