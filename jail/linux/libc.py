"""Raw system calls that raise OSError, and what Python lacks of the C library."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
_syscall = libc.syscall
_syscall.restype = ctypes.c_long
# A void pointer is a whole register wide, and ctypes makes one of an int, bytes or None.
_syscall.argtypes = [ctypes.c_long, *[ctypes.c_void_p] * 6]
_UNUSED = (None,) * 6

# Calls from 424 up have one number on every architecture.
_NUMBERS = {
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "fspick": 433,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
}
# The older calls, on x86-64 and on arm64.
_BY_MACHINE = {
    "unshare": (272, 97),
    "pivot_root": (155, 41),
    "umount2": (166, 39),
    "setns": (308, 268),
    "seccomp": (317, 277),
    "prctl": (157, 167),
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "fchownat": (260, 54),
    "tee": (276, 77),
    "memfd_create": (319, 279),
    "renameat2": (316, 276),
    "statx": (332, 291),
    "fstatfs": (138, 44),
    "inotify_init1": (294, 26),
    "inotify_add_watch": (254, 27),
    "inotify_rm_watch": (255, 28),
    "timerfd_create": (283, 85),
    "timerfd_settime": (286, 86),
}
if (_column := {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)) is not None:
    _NUMBERS |= {name: numbers[_column] for name, numbers in _BY_MACHINE.items()}


def syscall(call: str | int, *arguments: int | bytes | None, about: str | None = None) -> int:
    """Make a system call, by name or number. `about` is the path to blame in an error."""
    number = _NUMBERS[call] if isinstance(call, str) else call
    result: int = _syscall(number, *arguments, *_UNUSED[len(arguments) :])
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{call}: {os.strerror(code)}", about)
    return result


def fnmatch(pattern: str, name: str) -> bool:
    """Unlike Python's, it knows escapes, `[^...]` and classes such as `[:digit:]`, as git does."""
    return not libc.fnmatch(os.fsencode(pattern), os.fsencode(name), 0)


def address_of(data: bytes) -> int:
    """Where `data` lives, for a struct that points to it. Keep `data` alive meanwhile."""
    return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
