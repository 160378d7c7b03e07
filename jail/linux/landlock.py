"""Landlock: see landlock(7)."""

import os
import stat
import struct
from collections.abc import Iterable

from jail.linux.landlock_rights import PathRule, Right
from jail.linux.libc import syscall
from jail.linux.mounts import open_path

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_MAKE_CHAR, _MAKE_BLOCK = 1 << 6, 1 << 11
_REFER, _TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 13, 1 << 14, 1 << 15, 1 << 16
_FIRST_ABI = (1 << 13) - 1
_ADDED_IN = {2: _REFER, 3: _TRUNCATE, 5: _IOCTL_DEV, 9: _RESOLVE_UNIX}
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3

SCOPES_ABI, SOCKETS_ABI = 6, 9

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


def handled(version: int) -> int:
    """Every file right that this ABI can withhold."""
    return _FIRST_ABI | sum(right for since, right in _ADDED_IN.items() if version >= since)


def restrict_self(version: int, rules: Iterable[PathRule]) -> None:
    """Keep only these rights beneath these paths."""
    known = handled(version)
    scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if version >= SCOPES_ABI else 0
    attr = struct.pack("QQQ", known, 0, scopes)
    ruleset = syscall("landlock_create_ruleset", attr, len(attr), 0)
    for path, groups in rules:
        rights = 0
        for group in groups:
            rights |= _RIGHTS[group] & known
        fd = open_path(path)
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _FILE_RIGHTS
        if rights:
            syscall("landlock_add_rule", ruleset, 1, struct.pack("=Qi", rights, fd), 0, about=path)
        os.close(fd)
    syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
