"""The output of one cell, put together from bytes that jailed code chose. Pure, and bounded."""

import base64
import json
import re

from jail.agents import png, reply
from jail.capture import Capture

MAX_LINE = 6 << 20
MAX_IMAGES = 8
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}m")
_MESSAGE = re.compile(rb'\{"cell": (\d{1,18}), "kind": "(text|error|image|done)", "data": (".*")\}')


class Garbled(Exception):
    """The kernel broke the protocol, so nothing more that it says can be placed."""


class Cell:
    def __init__(self, number: int, cap: int) -> None:
        """`cap` is the bytes to keep, of the output and of the error."""
        self.number, self.done, self.failed = number, False, False
        self.images: list[bytes] = []
        self._streams = {"text": Capture(cap), "error": Capture(cap)}
        self._line = bytearray()
        self._figures = 0
        self._rejected: list[str] = []

    def feed(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._take(self._line + end)
            self._line.clear()
        self._line += rest
        if len(self._line) > MAX_LINE:
            raise Garbled

    def _take(self, line: bytearray) -> None:
        # Only a string is parsed. Nested JSON would cost far more memory than its bytes.
        if not (found := _MESSAGE.fullmatch(line)) or int(found[1]) != self.number or self.done:
            raise Garbled
        try:
            kind, data = found[2].decode(), json.loads(found[3])
        except ValueError:
            raise Garbled from None
        if kind == "image":
            self._add_image(data)
        elif kind == "done":
            self.done = True
        else:
            self.failed |= kind == "error"
            self._streams[kind].add(data.encode(errors="replace"))

    def _add_image(self, data: str) -> None:
        self._figures += 1
        if self._figures <= MAX_IMAGES:
            try:
                self.images.append(png.cleaned(base64.b64decode(data)))
            except ValueError as error:
                self._rejected.append(f"[figure {self._figures} was left out: {error}]")

    def shown(self, stream: str, room: int) -> str:
        capture = self._streams[stream]
        text = _COLOUR.sub("", capture.value().decode(errors="replace"))
        return reply.shortened(text, room, capture.truncated)

    def figure_notes(self) -> str:
        surplus = f"[only the first {MAX_IMAGES} of {self._figures} figures were kept]"
        return reply.lines(*self._rejected, surplus if self._figures > MAX_IMAGES else "")
