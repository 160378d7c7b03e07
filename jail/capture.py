"""Keeping the start and the end of a stream, in bounded memory."""


class Capture:
    def __init__(self, cap: int | None) -> None:
        self._head_room = None if cap is None else cap - cap // 2
        self._tail_room = (cap or 0) // 2
        self._head: list[bytes] = []
        self._tail = bytearray()
        self._beyond_head = 0

    def add(self, data: bytes) -> bytes:
        """Returns the part of `data` that belongs to the start."""
        head = data[: self._head_room]
        if head:
            self._head.append(head)
        if self._head_room is not None:
            self._head_room -= len(head)
            if rest := len(data) - len(head):
                self._beyond_head += rest
                self._tail += memoryview(data)[len(data) - min(rest, self._tail_room) :]
                del self._tail[: max(0, len(self._tail) - self._tail_room)]
        return head

    @property
    def truncated(self) -> bool:
        return self._beyond_head > self._tail_room

    @property
    def tail(self) -> bytes:
        return bytes(self._tail)

    def value(self) -> bytes:
        return b"".join((*self._head, self._tail))
