"""The output of one cell, put together from bytes that jailed code chose. Pure, and bounded."""

import base64
import json
import re
from collections.abc import Callable
from typing import Any, Literal

from jail.agents import png
from jail.agents.execution import CellError, RichResult
from jail.capture import Capture

MAX_LINE = 6 << 20
MAX_IMAGES = 8
MAX_RESULTS = 64
# Bytes for each form, over all of a cell's results. Parsed JSON takes many times its size.
_ROOM = {"plain": 4 << 20, "html": 4 << 20, "json": 1 << 20}
_DEEPEST_JSON = 50
_LONGEST_NAME, _LONGEST_VALUE = 200, 10_000
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}m")
_MESSAGE = re.compile(rb'\{"cell": (\d{1,18}), "kind": "([a-z_]{1,16})", "data": (".*")\}')

Event = Literal["stdout", "stderr", "result"]


class Garbled(Exception):
    """The kernel broke the protocol, so nothing more that it says can be placed."""


class Cell:
    """kernel_inside.py describes the messages."""

    def __init__(
        self, number: int, cap: int, tell: Callable[[Event, Any], None] = lambda *_: None
    ) -> None:
        """`cap` is the bytes to keep of each text. `tell` gets output and results as they come."""
        self.number, self.done, self.failed = number, False, False
        self.value: str | None = None
        self.results: list[RichResult] = []
        self._cap, self._tell = cap, tell
        self._texts = {name: Capture(cap) for name in ("stdout", "stderr", "output", "traceback")}
        self._error_name, self._error_value = "Error", ""
        self._line = bytearray()
        self._room = dict(_ROOM)
        self._cut: set[str] = set()
        self._figures = 0
        self._rejected: list[str] = []
        self._begin_result()

    def _begin_result(self) -> None:
        self._forms: dict[str, Any] = {}
        self._plain: Capture | None = None
        self._is_figure = False

    def feed(self, data: bytes) -> None:
        *ends, rest = data.split(b"\n")
        for end in ends:
            self._take(*self._parse(self._line + end))
            self._line.clear()
        self._line += rest
        if len(self._line) > MAX_LINE:
            raise Garbled

    def _parse(self, line: bytearray) -> tuple[str, bytes]:
        # Only a string is parsed. Nested JSON would cost far more memory than its bytes.
        if not (found := _MESSAGE.fullmatch(line)) or int(found[1]) != self.number or self.done:
            raise Garbled
        try:
            return found[2].decode(), json.loads(found[3]).encode(errors="replace")
        except ValueError:
            raise Garbled from None

    def _take(self, kind: str, data: bytes) -> None:
        match kind:
            case "stdout" | "stderr":
                self._texts[kind].add(data)
                self._texts["output"].add(data)
                self._tell(kind, data.decode())
            case "traceback":
                self.failed = True
                self._texts[kind].add(data)
            case "error_name":
                self.failed, self._error_name = True, _decoded(data[:_LONGEST_NAME])
            case "error_value":
                self._error_value = _decoded(data[:_LONGEST_VALUE])
            case "png":
                self._add_figure(data)
            case "plain":
                self._plain = self._plain or Capture(self._cap)
                self._plain.add(data)
                if not self._is_figure:
                    self._texts["output"].add(data)
            case "html" | "json":
                self._add_markup(kind, data)
            case "too_long":
                self._cut.add("results")
            case "display" | "value":
                self._end_result(is_value=kind == "value")
            case "done":
                self.done = True
            case _:
                raise Garbled

    def _add_figure(self, data: bytes) -> None:
        self._is_figure = True
        self._figures += 1
        if self._figures <= MAX_IMAGES:
            try:
                self._forms["png"] = png.cleaned(base64.b64decode(data))
            except ValueError as error:
                self._rejected.append(f"figure {self._figures} was left out: {error}")

    def _add_markup(self, kind: str, data: bytes) -> None:
        if self._fits(kind, data):
            try:
                self._forms[kind] = _plain_json(data) if kind == "json" else data.decode()
            except (ValueError, RecursionError):
                self._cut.add("results")

    def _fits(self, form: str, data: bytes) -> bool:
        if len(data) > self._room[form]:
            self._cut.add("results")
            return False
        self._room[form] -= len(data)
        return True

    def _end_result(self, is_value: bool) -> None:
        if plain := self._plain:
            text = plain.value()
            if not self._is_figure:
                self._texts["output"].add(b"\n")
            if is_value:
                self.value = _decoded(text)
            if plain.truncated:
                self._cut |= {"results", "value"} if is_value else {"results"}
            if self._fits("plain", text):
                self._forms["text"] = _decoded(text)
        # Figures have a count of their own, and the value comes last, so neither is crowded out.
        is_first_value = is_value and not any(result.is_value for result in self.results)
        if len(self.results) >= MAX_RESULTS and "png" not in self._forms and not is_first_value:
            self._cut.add("results")
        elif self._forms:
            self.results.append(RichResult(**self._forms, is_value=is_value))
            self._tell("result", self.results[-1])
        self._begin_result()

    def text(self, name: str) -> str:
        return _decoded(self._texts[name].value())

    def error(self) -> CellError | None:
        if not self.failed:
            return None
        return CellError(self._error_name, self._error_value, uncoloured(self.text("traceback")))

    def truncated(self) -> tuple[str, ...]:
        cut = self._cut | {name for name, capture in self._texts.items() if capture.truncated}
        return tuple(sorted(cut | {"results"} if self.figure_notes() else cut))

    def figure_notes(self) -> tuple[str, ...]:
        if self._figures <= MAX_IMAGES:
            return tuple(self._rejected)
        return *self._rejected, f"only the first {MAX_IMAGES} of {self._figures} figures were kept"


def uncoloured(text: str) -> str:
    return _COLOUR.sub("", text)


def _decoded(data: bytes) -> str:
    return data.decode(errors="replace")


def _plain_json(data: bytes) -> Any:
    """Only what any JSON library can write again: no NaN, half surrogate or deep nesting."""
    parsed = json.loads(data)
    json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()
    level = [parsed]
    for _ in range(_DEEPEST_JSON):
        nested = (item for item in level if isinstance(item, dict | list))
        level = [x for item in nested for x in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise ValueError("nested too deeply")
    return parsed
