"""A command on a terminal, which a model of the OpenAI Agents SDK reads a piece at a time."""

import asyncio
import codecs

from agents.sandbox.session import pty_types

from jail import AsyncProcess
from jail.agents import adapting

_LAST_OUTPUT_WAIT = 0.5  # A process that it left behind can hold the terminal open for good.


class Terminal:
    def __init__(self, process: AsyncProcess, process_id: int, max_output: int) -> None:
        self._process, self._id, self._max_output = process, process_id, max_output
        self._unread, self._was_cut = bytearray(), False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._serving = asyncio.create_task(self._serve())

    @property
    def has_ended(self) -> bool:
        return self._serving.done()

    async def _serve(self) -> None:
        reading = asyncio.create_task(self._keep_output())
        try:
            await self._process.wait()
            await asyncio.wait([reading], timeout=_LAST_OUTPUT_WAIT)
        finally:
            reading.cancel()
            await self._process.close()

    async def _keep_output(self) -> None:
        while chunk := await self._process.stdout.read(1 << 16):
            self._unread += chunk
            if len(self._unread) > self._max_output:
                del self._unread[: -self._max_output]
                self._was_cut = True

    def type(self, text: str) -> None:
        if not self._process.stdin.is_closing():
            self._process.stdin.write(text.encode(errors="replace"))

    async def read(self, milliseconds: int, max_tokens: int | None) -> pty_types.PtyExecUpdate:
        """What is new once the command has ended, or that time has passed."""
        await asyncio.wait([self._serving], timeout=milliseconds / 1000)
        text = self._decoder.decode(self._unread, final=self.has_ended)
        if self._was_cut:
            text = f"jail: earlier output was cut\n{text}"
        self._unread, self._was_cut = bytearray(), False
        text, tokens = pty_types.truncate_text_by_tokens(text, max_tokens)
        if not self.has_ended:
            return pty_types.PtyExecUpdate(self._id, text.encode(), None, tokens)
        self._serving.result()
        result = self._process.result
        assert result is not None
        output = (text + adapting.remarks(result)).encode(errors="backslashreplace")
        return pty_types.PtyExecUpdate(None, output, result.exit_code, tokens)

    async def close(self) -> None:
        self._process.kill()
        await asyncio.wait([self._serving])
