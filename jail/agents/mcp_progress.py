"""Progress notifications for one MCP call, at a pace that no command can raise."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable

from jail.agents.cell import uncoloured
from jail.text import printable

_EVERY = 0.25
_EVERY_WHEN_SILENT = 2.0
_LONGEST_MESSAGE = 2000


class Progress:
    def __init__(self) -> None:
        self._lock, self._unsent, self._is_cut = threading.Lock(), "", False

    def add(self, output: str) -> None:
        """Called in the thread that reads the output, which never waits for the client."""
        with self._lock:
            text = self._unsent + output
            self._unsent = text[-_LONGEST_MESSAGE:]
            self._is_cut = self._is_cut or len(text) > _LONGEST_MESSAGE

    def _take(self) -> str:
        with self._lock:
            text = f"[...]{self._unsent}" if self._is_cut else self._unsent
            self._unsent, self._is_cut = "", False
        return printable(uncoloured(text), keep="\n\t")

    async def send(self, report: Callable[[float, None, str | None], Awaitable[None]]) -> None:
        """Runs until cancelled. Progress is the seconds so far, since MCP wants it to rise."""
        began = sent = time.monotonic()
        while True:
            await asyncio.sleep(_EVERY)
            now, message = time.monotonic(), self._take()
            if message or now - sent >= _EVERY_WHEN_SILENT:
                sent = now
                await report(round(now - began, 3), None, message or None)
