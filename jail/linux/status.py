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


def signals(pid: int, *fields: bytes) -> set[int]:
    """Those in any of these masks, such as SigIgn."""
    masks = [int(_field(pid, field)[0], 16) for field in fields]
    return {bit + 1 for bit in range(64) for mask in masks if mask >> bit & 1}
