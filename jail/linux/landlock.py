"""Landlock: see landlock(7)."""

import functools
import os
import stat
import struct
from collections.abc import Iterable
from typing import NamedTuple

from jail.linux.descriptors import closing
from jail.linux.landlock_rights import PathRule, Right
from jail.linux.libc import syscall
from jail.linux.mounts import open_path

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK = 1 << 6, 1 << 11
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_FIRST_ABI = (1 << 13) - 1
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3

REFER_ABI, TRUNCATE_ABI, IOCTL_ABI, SCOPES_ABI, SOCKETS_ABI = 2, 3, 5, 6, 9
_ADDED_IN = {
    REFER_ABI: _REFER,
    TRUNCATE_ABI: _TRUNCATE,
    IOCTL_ABI: _IOCTL_DEV,
    SOCKETS_ABI: _RESOLVE_UNIX,
}

_RIGHTS = {
    Right.LIST: _READ_DIR,
    Right.READ: _READ_FILE | _READ_DIR,
    Right.WRITE: (_FIRST_ABI | _REFER | _TRUNCATE) & ~(_EXECUTE | _MAKE_CHAR | _MAKE_BLOCK),
    Right.EXECUTE: _EXECUTE,
    Right.DEVICE: _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV,
    Right.CONNECT: _RESOLVE_UNIX,
}


def abi() -> int:
    """The kernel's Landlock ABI, or 0 where it is missing or switched off."""
    try:
        return syscall("landlock_create_ruleset", None, 0, 1)
    except OSError:
        return 0


class Ruleset(NamedTuple):
    """As much of Landlock as a jail uses on one kernel."""

    abi: int  # 0 if it uses none.
    handled: int  # The file rights that are withheld, unless a rule allows them.
    scopes: int

    def allowed(self, groups: Right, is_dir: bool) -> int:
        """A rule's rights, less those that this kernel would reject on such a file."""
        rights = _rights_in(groups) & self.handled
        return rights if is_dir else rights & _FILE_RIGHTS


@functools.cache  # Going through a Flag takes longer than adding the rule.
def _rights_in(groups: Right) -> int:
    rights = 0
    for group in groups:
        rights |= _RIGHTS[group]
    return rights


def fit(kernel_abi: int) -> Ruleset:
    """The ruleset for a kernel with this ABI. Pure."""
    if kernel_abi < REFER_ABI:
        # Under ABI 1, any ruleset makes every move or link between directories fail with EXDEV.
        return Ruleset(abi=0, handled=0, scopes=0)
    handled = _FIRST_ABI
    for since, right in _ADDED_IN.items():
        if kernel_abi >= since:
            handled |= right
    scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if kernel_abi >= SCOPES_ABI else 0
    return Ruleset(kernel_abi, handled, scopes)


def restrict_self(ruleset: Ruleset, rules: Iterable[PathRule]) -> None:
    """Keep only these rights beneath these paths."""
    attr = struct.pack("QQQ", ruleset.handled, 0, ruleset.scopes)
    with closing(syscall("landlock_create_ruleset", attr, len(attr), 0)) as ruleset_fd:
        for path, groups in rules:
            with closing(open_path(path)) as fd:
                if rights := ruleset.allowed(groups, stat.S_ISDIR(os.fstat(fd).st_mode)):
                    beneath = struct.pack("=Qi", rights, fd)
                    syscall("landlock_add_rule", ruleset_fd, 1, beneath, 0, about=path)
        syscall("landlock_restrict_self", ruleset_fd, 0)
