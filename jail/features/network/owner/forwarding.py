"""Passing one HTTP request on, and its answer back.

This follows RFC 9110 and 9112, but adds no `Via`, ignores `Max-Forwards`, and refuses transfer
codings other than `chunked`.
"""

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from typing import Any

import h11

from jail.features.network.owner import (
    credentials,
    fields,
    logins,
    relay,
    response_filter,
    websocket,
)
from jail.features.network.owner.connector import Refused
from jail.features.network.owner.credentials import Secret
from jail.features.network.owner.fields import Headers
from jail.features.network.owner.mask import Mask
from jail.features.network.owner.peer import Peer
from jail.features.network.owner.request_gate import Passage
from jail.features.network.owner.response_filter import Body, ResponseFilter
from jail.features.network.owner.streams import Stream

_MOST_HELD = 2 << 20


class Exchange:
    """`extra` replaces the request's headers of the same names.

    The secrets in `inject` go into the request. Those in `conceal` are kept out of the answer.
    """

    def __init__(
        self,
        client: Peer,
        server: Peer,
        request: h11.Request,
        extra: Headers,
        passage: Passage,
        *,
        inject: Sequence[Secret],
        conceal: Sequence[Secret],
    ) -> None:
        self._client, self._server, self._request = client, server, request
        self._extra, self._inject, self._passage = extra, inject, passage
        self._refusal: Refused | None = None
        self._is_old_client = request.http_version < b"1.1"
        # The host's proxy may quote the request, as for TRACE.
        quoted = [value.split()[-1] for name, value in extra if name == b"Proxy-Authorization"]
        self._mask = Mask([*(text for secret in conceal for text in secret.masked), *quoted])
        self._filter = ResponseFilter(request, self._mask) if conceal else None

    async def run(self, target: bytes) -> None:
        method, headers = self._request.method, self._request_headers(target)
        held = await self._hold_body()
        await self._server.send(h11.Request(method=method, target=target, headers=headers))
        upload = asyncio.ensure_future(self._upload(held))
        try:
            answer = await self._pass_interim_answers()
            if isinstance(answer, h11.Response):
                await self._pass_answer(answer)
        except (OSError, h11.ProtocolError):
            if self._refusal is None:
                raise
        finally:
            upload.cancel()  # A server may answer before it has read the body.
            await asyncio.gather(upload, return_exceptions=True)
        if self._refusal:
            raise self._refusal
        if answer.status_code == 101:
            await self._relay_upgraded(fields.tokens(answer, b"upgrade"))

    def _request_headers(self, target: bytes) -> Headers:
        request = self._request
        headers, upgrade = fields.end_to_end(request), fields.members(request, b"upgrade")
        if self._filter:
            headers = self._filter.request_headers(headers)
            upgrade = list(filter(response_filter.is_readable_protocol, upgrade))
        if self._passage.is_ruled:  # Any other protocol could carry requests unread.
            upgrade = [each for each in upgrade if each.lower() == b"websocket"]
        if self._is_old_client:  # HTTP/1.0 has neither, but the server sees HTTP/1.1 from us.
            headers, upgrade = fields.without(headers, b"expect"), []
        options = []
        if b"h2c" in map(bytes.lower, upgrade):  # The offer is void without its settings.
            options += [(b"HTTP2-Settings", v) for v in fields.values(request, b"http2-settings")]
            headers = fields.without(headers, b"http2-settings")
        if b"trailers" in fields.tokens(request, b"te") and not self._is_old_client:
            options.append((b"TE", b"trailers"))
        close = b"close" in fields.tokens(request, b"connection")
        ours = fields.next_hop(close=close, upgrade=upgrade, options=options)
        known = [secret.login for secret in self._inject if secret.login]
        headers = logins.add(request.method, target, headers, known)
        return fields.replaced(credentials.inject(headers, self._inject), self._extra) + ours

    async def _hold_body(self) -> list[Any]:
        """The start of a body that is screened. A server may act on a request that is cut short."""
        held, size, screen = list[Any](), 0, self._passage.screen
        if screen and self._client.http.they_are_waiting_for_100_continue:
            await self._client.send(h11.InformationalResponse(status_code=100, headers=[]))
        while screen and size < _MOST_HELD:
            held.append(event := await self._client.receive())
            if not isinstance(event, h11.Data):
                break
            screen(bytes(event.data))
            size += max(len(event.data), 1024)  # A tiny chunk takes memory too.
        return held

    async def _upload(self, held: list[Any]) -> None:
        client, server = self._client, self._server
        with contextlib.suppress(h11.ProtocolError, OSError):
            while held and isinstance(held[0], h11.Data):
                await server.send(h11.Data(held.pop(0).data))
            while isinstance(event := held.pop() if held else await client.receive(), h11.Data):
                if not self._may_send(bytes(event.data)):
                    return
                await server.send(h11.Data(event.data))
            await server.send(h11.EndOfMessage(headers=fields.trailers(self._request, event)))
            if client.has_unread or await client.stream.fill():
                return
        await server.stream.finish()  # The client has gone, so tell the server to stop.

    def _may_send(self, piece: bytes) -> bool:
        try:
            if self._passage.screen:
                self._passage.screen(piece)
        except Refused as refusal:
            self._refusal = refusal
            self._server.stream.sock.shutdown(socket.SHUT_RDWR)  # That ends the wait for an answer.
        return self._refusal is None

    def _masked(self, headers: Headers) -> Headers:
        return [(self._mask.whole(name), self._mask.whole(value)) for name, value in headers]

    async def _pass_interim_answers(self) -> h11.Response | h11.InformationalResponse:
        """Returns the final answer, still unsent, or a 101 that was sent."""
        while isinstance(answer := await self._server.receive(), h11.InformationalResponse):
            if self._is_old_client:
                continue
            status, headers = answer.status_code, fields.end_to_end(answer)
            if status == 101:
                if self._passage.is_ruled and fields.tokens(answer, b"upgrade") != [b"websocket"]:
                    raise ConnectionAbortedError("the server has switched to another protocol")
                if self._filter:
                    response_filter.check_switch(answer)
                headers += fields.next_hop(close=False, upgrade=fields.members(answer, b"upgrade"))
            reason, headers = self._mask.whole(answer.reason), self._masked(headers)
            await self._client.send(
                h11.InformationalResponse(status_code=status, reason=reason, headers=headers)
            )
            if status == 101:
                return answer
        if not isinstance(answer, h11.Response):
            raise ConnectionResetError("the server closed the connection without an answer")
        return answer

    def _is_last(self, answer: h11.Response) -> bool:
        """Whether the client must be told not to use the connection again."""
        is_framed = (
            self._request.method == b"HEAD"
            or answer.status_code in (204, 304)
            or any(name in (b"content-length", b"transfer-encoding") for name, _ in answer.headers)
        )
        return (
            not is_framed
            or answer.http_version < b"1.1"
            or b"close" in fields.tokens(answer, b"connection")
            or self._client.http.their_state is h11.SEND_BODY
            or fields.is_framed_twice(self._request)
        )

    async def _pass_answer(self, answer: h11.Response) -> None:
        status, headers, body = answer.status_code, fields.end_to_end(answer), Body(self._mask)
        if self._filter:
            status, headers, body = self._filter.answer(answer, headers)
        reason = self._mask.whole(answer.reason) if status == answer.status_code else b""
        required = fields.members(answer, b"upgrade") if status == 426 else []
        headers += fields.next_hop(close=self._is_last(answer), upgrade=required)
        await self._client.send(
            h11.Response(status_code=status, reason=reason, headers=self._masked(headers))
        )
        if self._is_old_client:  # It takes a plain close for the end of the body.
            with relay.reset_if_cancelled(self._client.stream):
                async with relay.reset_on_error(self._client.stream):
                    await self._pass_body(answer, body, chunked=False)
        else:
            has_length = any(name.lower() == b"content-length" for name, _ in headers)
            await self._pass_body(answer, body, chunked=not has_length)

    async def _pass_body(self, answer: h11.Response, body: Body, *, chunked: bool) -> None:
        while isinstance(event := await self._server.receive(), h11.Data):
            for data in body.feed(bytes(event.data)):
                await self._client.send(h11.Data(data))
                if self._filter:  # One read can unpack to 64 MiB, and other jails share the loop.
                    await asyncio.sleep(0)
        await self._client.send(h11.Data(body.flush()))
        trailers = self._masked(fields.trailers(answer, event)) if chunked else []
        await self._client.send(h11.EndOfMessage(headers=trailers))

    async def _relay_upgraded(self, protocols: list[bytes]) -> None:
        near, far = self._client.detach(), self._server.detach()
        if not self._filter:
            inbound = relay.pump(far, near)
        elif any(protocol.startswith(b"websocket") for protocol in protocols):
            inbound = websocket.pump_masked(far, near, self._mask)
        else:
            inbound = _pump_masked(far, near, self._mask)
        await relay.join(near, far, inbound=inbound)


async def _pump_masked(source: Stream, sink: Stream, mask: Mask) -> None:
    while data := await source.read():
        await sink.write(mask.feed(data))
    if not source.truncated:  # If it was cut, the held bytes may be the start of a secret.
        await sink.write(mask.flush())
    await sink.finish_like(source)
