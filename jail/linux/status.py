"""Facts from /proc/PID/status."""

import os


def _field(pid: int | str, name: bytes) -> list[bytes]:
    fd = os.open(f"/proc/{pid}/status", os.O_RDONLY)
    try:
        text = os.read(fd, 1 << 16)
    finally:
        os.close(fd)
    return text.partition(b"\n%s:" % name)[2].partition(b"\n")[0].split()


def umask() -> int:
    """`os.umask` can only read it by changing it, which other threads would see."""
    return int(_field("thread-self", b"Umask")[0], 8)


def pids(pid: int | str) -> list[int]:
    """A process's pid in each namespace from ours down to its own."""
    return [int(number) for number in _field(pid, b"NSpid")]
