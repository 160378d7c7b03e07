"""Facts from /proc/PID/status."""


def _field(pid: int | str, name: bytes) -> list[bytes]:
    with open(f"/proc/{pid}/status", "rb", buffering=0) as file:
        text = file.read(1 << 16)
    return text.partition(b"\n%s:" % name)[2].partition(b"\n")[0].split()


def umask() -> int:
    """`os.umask` can only read it by changing it, which other threads would see."""
    return int(_field("thread-self", b"Umask")[0], 8)


def pids(pid: int | str, field: bytes = b"NSpid") -> list[int]:
    """A process's pid in each namespace from ours down to its own. NStgid gives its leader's."""
    return [int(number) for number in _field(pid, field)]
