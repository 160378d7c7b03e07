"""The irreversible steps. Every command inherits all of them."""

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
    overrides_modes: bool,
) -> None:
    """Call inside the jail's namespaces and cgroup. Any failure raises, and nothing is run."""
    # Inside the user namespace, so that RLIMIT_NPROC counts this jail's processes alone.
    _set_rlimits(spec.limits, has_pids_max)
    privileges.drop_capabilities(keep_dac_override=overrides_modes)
    # Landlock and seccomp demand this of a process without capabilities.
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


def _set_rlimits(limits: Limits, has_pids_max: bool) -> None:
    lower(resource.RLIMIT_CORE, 0)
    lower(resource.RLIMIT_FSIZE, limits.file_size)
    if limits.processes:
        # One more leaves the refusal to the cgroup, which counts it, so that it can be reported.
        spare = 1 if has_pids_max else 0
        lower(resource.RLIMIT_NPROC, limits.processes + _OURS + spare)
    if not limits.has_few_open_files:
        lower(resource.RLIMIT_NOFILE, limits.open_files)
