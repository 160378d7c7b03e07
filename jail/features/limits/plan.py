"""The disk limit, and telling language runtimes the limits that they would take from the host.

A jail has no /sys/fs/cgroup, and often no cgroup at all, so variables are the one way that always
works. Each is set only where the runtime's own choice would not fit.
"""

import math
import os

from jail.plan import environment
from jail.plan.planner import JailDraft, Planner
from jail.protocol.spec import Spec

JVM_OPTIONS = "JAVA_TOOL_OPTIONS"
NODE_OPTIONS = "NODE_OPTIONS"
# `nproc`, OpenBLAS, MKL and PyTorch follow OpenMP's.
_CPU_COUNTS = (
    "OMP_NUM_THREADS",
    "GOMAXPROCS",
    "RAYON_NUM_THREADS",
    "PYTHON_CPU_COUNT",
    "DOTNET_PROCESSOR_COUNT",
)
VARIABLES = (JVM_OPTIONS, NODE_OPTIONS, "GOMEMLIMIT", *_CPU_COUNTS)
_MIB = 1 << 20
_LARGEST_NODE_HEAP = 4096 * _MIB  # That Node chooses by itself.
_SMALLEST_NODE_HEAP = 16 * _MIB


class LimitPlanner(Planner):
    def add_defaults(self) -> None:
        _size_runtimes(self.draft)

    def adjust_spec(self, spec: Spec) -> Spec:
        profile = self.draft.profile
        is_workspace_stored = profile.workspace_mode in ("stage", "scratch")
        if is_workspace_stored or profile.image or profile.has_lasting_home:
            spec = spec._replace(limits=spec.limits._replace(disk=profile.disk))
            return spec.with_syscalls(disk=profile.disk)
        if profile.disk:
            self.draft.warnings.append(
                "limits.disk bounds nothing here: it covers a stage, a scratch workspace, a home "
                "that lasts and an image's layer, but not the host's own directories"
            )
        return spec


def _size_runtimes(draft: JailDraft) -> None:
    """An allowlist's environment stays bare, but for a JVM or Node that it names."""
    capacity = draft.host.machine.capacity()
    profile, any_program = draft.profile, draft.any_program
    listed = set(map(os.path.basename, profile.allow_exec or ()))
    has_jvm, has_node = any_program or "java" in listed, any_program or "node" in listed
    turned_off = {name for name, value in environment.granted(draft).items() if not value}
    has_jvm &= JVM_OPTIONS not in turned_off
    has_node &= NODE_OPTIONS not in turned_off

    if profile.memory and profile.memory < capacity.memory:
        # The other half is for stacks, compiled code, child processes and the files in /tmp.
        heap = profile.memory // 2
        if has_jvm and capacity.memory // 4 > heap:  # A JVM takes a quarter of what it sees.
            # Not -Xmx: a larger -Xms would then be an error, and a percentage would be ignored.
            draft.add_options(JVM_OPTIONS, f"-XX:MaxRAM={profile.memory}")
            draft.add_options(JVM_OPTIONS, "-XX:MaxRAMPercentage=50")
        if has_node and heap < _LARGEST_NODE_HEAP:
            megabytes = max(heap, _SMALLEST_NODE_HEAP) // _MIB
            draft.add_options(NODE_OPTIONS, f"--max-old-space-size={megabytes}")
        if any_program:  # A soft limit: past it, Go only collects more often.
            draft.variables["GOMEMLIMIT"] = str(profile.memory * 3 // 4)

    if profile.cpus and (cpus := math.ceil(profile.cpus)) < capacity.cpus:
        if any_program:
            draft.variables |= dict.fromkeys(_CPU_COUNTS, str(cpus))
        # A JVM announces its options on stderr, which a smaller thread pool alone is not worth.
        if has_jvm and JVM_OPTIONS in draft.options:
            draft.add_options(JVM_OPTIONS, f"-XX:ActiveProcessorCount={cpus}")
