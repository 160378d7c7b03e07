"""Compiling a syscall filter with pyseccomp. Its import runs ldconfig twice: see sonames.py."""

import errno
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

import pyseccomp

# An argument test is (index, mask, value). A rule applies when all of its tests hold.
Test = tuple[int, int, int]
Rule = tuple[str, str, tuple[Test, ...]]

_ACTIONS = {
    "allow": pyseccomp.ALLOW,
    "notify": pyseccomp.NOTIFY,
    "trace": pyseccomp.TRACE(0),
    "no_protocol": pyseccomp.ERRNO(errno.EPROTONOSUPPORT),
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
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # Offsets in struct seccomp_data.


class Override(NamedTuple):
    """A verdict that comes before the rules, which libseccomp cannot put in an order.

    Its tests are (index, value), on the low half of an argument, and all must hold.
    """

    name: str
    action: str
    equal: tuple[tuple[int, int], ...] = ()
    unequal: tuple[tuple[int, int], ...] = ()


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


def compile_overrides(overrides: Iterable[Override]) -> bytes:
    """BPF to put in front of a compiled filter, into which all other calls fall through."""
    code = []
    for name, action, equal, unequal in overrides:
        if (call := number(name)) < 0:
            continue
        tests = [(_NUMBER, call, True), (_ARCHITECTURE, pyseccomp.system_arch(), True)]
        tests += ((_ARGUMENTS + 8 * index, value, True) for index, value in equal)
        tests += ((_ARGUMENTS + 8 * index, value, False) for index, value in unequal)
        for position, (offset, value, must_equal) in enumerate(tests):
            past_return = 2 * (len(tests) - position) - 1
            jumps = (0, past_return) if must_equal else (past_return, 0)
            code += [(_LOAD, 0, 0, offset), (_JUMP_IF_EQUAL, *jumps, value)]
        code.append((_RETURN, 0, 0, _ACTIONS[action]))
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)
