"""Compiling a syscall filter with pyseccomp. Importing this module runs ldconfig twice."""

import errno
import os
import struct
from collections.abc import Iterable

import pyseccomp

# An argument test is (index, mask, value). A rule applies when all of its tests hold.
Test = tuple[int, int, int]
Rule = tuple[str, str, tuple[Test, ...]]

_ACTIONS = {
    "allow": pyseccomp.ALLOW,
    "notify": pyseccomp.NOTIFY,
    "trace": pyseccomp.TRACE(0),
    "pretend": pyseccomp.ERRNO(0),
    "eperm": pyseccomp.ERRNO(errno.EPERM),
}

# libseccomp takes a negative call number for x32, and kills. Tracers such as proot use one to
# cancel a call, and no kernel has such a call, so these instructions go first.
_NEGATIVE_IS_ENOSYS = b"".join(
    struct.pack("HBBI", *instruction)
    for instruction in (
        (0x20, 0, 0, 0),  # Load the call's number.
        (0x35, 0, 1, 0x80000000),  # Unless its sign bit is set, skip the next.
        (0x06, 0, 0, pyseccomp.ERRNO(errno.ENOSYS)),  # Return.
    )
)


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
        return _NEGATIVE_IS_ENOSYS + source.read()
