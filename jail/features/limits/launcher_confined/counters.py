"""What a jail's cgroup has counted, through descriptors that were opened before confinement."""

import os


class Counters:
    def __init__(self) -> None:
        self.mechanisms: dict[str, str] = {}  # For each limit that the cgroup holds.
        self._counters: dict[str, int] = {}

    def open(self, name: str, path: str) -> None:
        self._counters[name] = os.open(path, os.O_RDONLY)

    def _read(self, name: str, label: bytes) -> int:
        if name not in self._counters:
            return 0
        text = os.pread(self._counters[name], 512, 0)
        return int(text[text.index(label) + len(label) :].split(None, 1)[0])

    def oom_kills(self) -> int:
        return self._read("oom_kills", b"oom_kill ")

    def refused_forks(self) -> int:
        return self._read("refused_forks", b"max ")

    def peak_memory(self) -> int:
        return self._read("peak", b"")
