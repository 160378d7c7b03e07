"""One end of an HTTP/1.1 connection: h11 on a stream."""

import contextlib
from typing import Any

import h11

from jail.features.network.owner.streams import CHUNK, Stream

MAX_HEAD = 1 << 16
_HEAD_STEP = 1 << 12  # h11 applies its cap between reads, so a head is read in small ones.


class Peer:
    def __init__(self, stream: Stream, role: Any) -> None:
        self.stream, self.http = stream, h11.Connection(role, MAX_HEAD)

    async def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            in_body = self.http.their_state is h11.SEND_BODY
            data = await self.stream.read(CHUNK if in_body else _HEAD_STEP)
            if in_body and not data and self.stream.truncated:  # RFC 9112, 9.8.
                raise ConnectionResetError("TLS ended inside a body, without its closing alert")
            self.http.receive_data(data)
        return event

    async def send(self, *events: Any) -> None:
        if data := b"".join(self.http.send(event) or b"" for event in events):
            await self.stream.write(data)

    def detach(self) -> Stream:
        """Leave HTTP, giving back what was read beyond it."""
        self.stream.pending = self.http.trailing_data[0] + self.stream.pending
        return self.stream

    @property
    def has_unread(self) -> bool:
        return bool(self.http.trailing_data[0] or self.stream.pending)

    def next_exchange(self) -> bool:
        """Whether the connection can carry another request."""
        reusable = self.http.our_state is self.http.their_state is h11.DONE
        if self.http.our_role is h11.CLIENT and self.has_unread:  # It is no answer to the next.
            return False
        if reusable:
            self.http.start_next_cycle()
        return reusable

    async def fail(self, status: int, reason: str, message: str) -> None:
        """Answer for ourselves, if an answer is still possible. `message` must be printable."""
        body = f"jail: {message}\n".encode(errors="backslashreplace")
        headers = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("X-Content-Type-Options", "nosniff"),
            ("X-Jail-Reason", ascii(message)[1:-1].strip()),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        with contextlib.suppress(h11.LocalProtocolError):
            await self.send(h11.Response(status_code=status, reason=reason, headers=headers))
            await self.send(h11.Data(body), h11.EndOfMessage())
