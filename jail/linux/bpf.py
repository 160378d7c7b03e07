"""Compiling a syscall filter with pyseccomp. Importing this module runs ldconfig twice."""

import errno
import os
from collections.abc import Iterable

import pyseccomp

# An argument test is (index, mask, value). A rule applies when all of its tests hold.
Test = tuple[int, int, int]
Rule = tuple[str, str, tuple[Test, ...]]

_ACTIONS = {
    "allow": pyseccomp.ALLOW,
    "notify": pyseccomp.NOTIFY,
    "eperm": pyseccomp.ERRNO(errno.EPERM),
}


def number(name: str) -> int:
    """Negative where this architecture or this libseccomp lacks the call."""
    return int(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))


def compile_filter(rules: Iterable[Rule]) -> bytes:
    """BPF for (name, action, tests) rules. Other calls get ENOSYS; other ABIs are killed."""
    context = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.ENOSYS))
    context.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    context.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)
    for name, action, tests in rules:
        if (call := number(name)) >= 0:
            arguments = (pyseccomp.Arg(i, pyseccomp.MASKED_EQ, mask, v) for i, mask, v in tests)
            context.add_rule(_ACTIONS[action], call, *arguments)
    reader, writer = os.pipe()  # A filter is at most 32 KiB, which a pipe holds.
    with open(reader, "rb") as source:
        with open(writer, "wb") as sink:
            context.export_bpf(sink)
        return source.read()
