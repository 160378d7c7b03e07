"""The output of a jail's detached commands, in bounded memory. The caller holds a lock."""

import bisect
from array import array

MOST_OF_A_STREAM = 1 << 20
MOST_OF_A_JAIL = 32 << 20
_HEAD = 1 << 16  # How much of a long stream's share goes to its start.
_MOST_TURNS = 2048


class Stream:
    """The start and the end of a stream. An offset counts every byte, kept or not."""

    def __init__(self) -> None:
        self._head, self._tail, self.total = bytearray(), bytearray(), 0

    def __len__(self) -> int:
        return len(self._head) + len(self._tail)

    def add(self, chunk: bytes) -> None:
        room_in_head = _HEAD - self.total if self.total == len(self._head) else 0
        self._head += chunk[:room_in_head]
        self._tail += chunk[room_in_head:]
        self.total += len(chunk)
        self.cut_to(MOST_OF_A_STREAM)

    def cut_to(self, size: int) -> None:
        if len(self) <= size:
            return
        if len(self) == self.total:  # The head adjoins the tail, so its end can serve as that.
            self._tail[:0] = self._head[size // 2 :]
        del self._head[size // 2 :]
        del self._tail[: max(0, len(self) - size)]

    def read(self, offset: int, end: int) -> tuple[int, bytes]:
        """The first kept bytes between these offsets, up to 64 KiB, and where they start."""
        part, base = self._head, 0
        if offset >= len(self._head):
            part, base = self._tail, self.total - len(self._tail)
        start = min(max(offset, base), end)
        if start == end:
            return end, b""
        return start, bytes(part[start - base : min(end, start + _HEAD) - base])

    def value(self) -> bytes:
        return b"".join((self._head, self._tail))


class Output:
    """One command's stdout and stderr, which have the numbers 0 and 1 here."""

    def __init__(self) -> None:
        self.streams = Stream(), Stream()
        self._latest = 0
        # The length of each stream at the latest moments when stdout followed stderr.
        self._turns = array("Q"), array("Q")

    @property
    def totals(self) -> tuple[int, int]:
        return self.streams[0].total, self.streams[1].total

    def add(self, number: int, chunk: bytes) -> None:
        if number < self._latest:
            for turns, total in zip(self._turns, self.totals, strict=True):
                turns.append(total)
                del turns[:-_MOST_TURNS]
        self._latest = number
        self.streams[number].add(chunk)

    def next_turn(self, offsets: list[int]) -> tuple[int, int]:
        """How far to read stdout and then stderr from `offsets`, to keep the two in order."""
        turn = min(map(bisect.bisect_right, self._turns, offsets))
        if turn == len(self._turns[0]):
            return self.totals
        return self._turns[0][turn], self._turns[1][turn]


class Outputs:
    """All of a jail's. The longest stream gives way, so a flood erases no short error message."""

    def __init__(self) -> None:
        self._kept: set[Output] = set()
        self._size = 0

    def new(self) -> Output:
        self._kept.add(output := Output())
        return output

    def add(self, output: Output, number: int, chunk: bytes) -> None:
        if output not in self._kept:
            return
        before = len(output.streams[number])
        output.add(number, chunk)
        self._size += len(output.streams[number]) - before
        while self._size > MOST_OF_A_JAIL:
            longest = max((stream for each in self._kept for stream in each.streams), key=len)
            self._cut(longest, len(longest) // 2)

    def forget(self, output: Output) -> None:
        self._kept.discard(output)
        for stream in output.streams:
            self._cut(stream, 0)

    def _cut(self, stream: Stream, size: int) -> None:
        before = len(stream)
        stream.cut_to(size)
        self._size -= before - len(stream)
