"""Facts from /proc. A `process` is a pid, or a directory such as /proc/PID/task/TID."""

import os

Ids = tuple[int, int, tuple[int, ...]]  # A uid, a gid and the other groups.


def read(process: int | str, name: str) -> bytes:
    """Empty if the process has ended, or has made itself non-dumpable and the file is private."""
    return _content(os.path.join("/proc", str(process), name))


def text(path: str) -> str:
    """A file of the kernel's, in /proc or /sys, stripped. Empty if it cannot be read."""
    return os.fsdecode(_content(path)).strip()


def _content(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def stat(process: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name. Empty if the process has gone."""
    return read(process, "stat").rpartition(b")")[2].split()


def state(process: int | str) -> bytes:
    """The kernel's letter, which is X if it has gone."""
    return (stat(process) or [b"X"])[0]


def _field(pid: int | str, name: bytes) -> list[bytes]:
    """From /proc/PID/status. Unlike the functions above, it raises OSError."""
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        status = file.read(1 << 16)
    return status.partition(b"\n%s:" % name)[2].partition(b"\n")[0].split()


def umask(thread: int | str = "thread-self") -> int:
    """`os.umask` can only read it by changing it, which other threads would see."""
    return int(_field(thread, b"Umask")[0], 8)


def pids(pid: int | str, field: bytes = b"NSpid") -> list[int]:
    """A process's pid in each namespace from ours down to its own. NStgid gives its leader's."""
    return [int(number) for number in _field(pid, field)]


def signals(pid: int, *fields: bytes) -> set[int]:
    """Those in any of these masks, such as SigIgn."""
    masks = [int(_field(pid, field)[0], 16) for field in fields]
    return {bit + 1 for bit in range(64) for mask in masks if mask >> bit & 1}


def file_ids(pid: int) -> Ids:
    """The uid, gid and other groups by which a thread's file calls are judged."""
    uids, gids, groups = (_field(pid, name) for name in (b"Uid", b"Gid", b"Groups"))
    return int(uids[3]), int(gids[3]), tuple(map(int, groups))
