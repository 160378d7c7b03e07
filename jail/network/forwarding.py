"""Passing one HTTP request on, and its answer back."""

import asyncio
import contextlib

import h11

from jail.network import credentials, streams
from jail.network.credentials import Headers, Mask, Secret
from jail.network.peer import Peer

_OURS = {b"proxy-authorization", b"proxy-authenticate", b"proxy-connection", b"keep-alive"}


def _end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    dropped = set(_OURS)
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        dropped.add(b"content-length")  # With both, two parsers can disagree on where it ends.
    return [
        (name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped
    ]


async def exchange(
    client: Peer,
    server: Peer,
    request: h11.Request,
    target: bytes,
    extra: Headers,
    secrets: list[Secret],
) -> None:
    """`extra` replaces the request's headers of the same names."""
    headers, spellings = credentials.inject(plain := _end_to_end(request), secrets)
    guarded = headers != plain
    if guarded:  # An answer that might repeat the secret has to be one that we can read.
        extra = [*extra, (b"Accept-Encoding", b"identity")]
        headers = [h for h in headers if h[0].lower() != b"sec-websocket-extensions"]
    replaced = {name.lower() for name, _ in extra}
    headers = [*extra, *(header for header in headers if header[0].lower() not in replaced)]
    await server.send(h11.Request(method=request.method, target=target, headers=headers))
    logins = [value.split()[-1] for name, value in extra if name == b"Proxy-Authorization"]
    mask = Mask(spellings + logins)  # The host's proxy may quote the request, as for TRACE.
    upload = asyncio.ensure_future(_upload(client, server))
    try:
        protocol = await _download(client, server, mask, guarded)
    finally:
        upload.cancel()  # A server may answer before it has read the body.
        await asyncio.gather(upload, return_exceptions=True)
    if client.http.our_state is h11.SWITCHED_PROTOCOL:
        near, far = client.detach(), server.detach()
        masked = _masked_frames if protocol == b"websocket" else _masked
        back = masked(far, near, mask) if secrets else streams.pump(far, near)
        await streams.together(streams.pump(near, far), back)


async def _upload(client: Peer, server: Peer) -> None:
    with contextlib.suppress(h11.ProtocolError, OSError):
        while isinstance(event := await client.receive(), h11.Data):
            await server.send(h11.Data(event.data))
        await server.send(h11.EndOfMessage())
        if client.has_unread or await client.stream.fill():
            return
    await server.stream.finish()  # So that it neither waits for the rest nor works for nobody.


async def _download(client: Peer, server: Peer, mask: Mask, guarded: bool) -> bytes | None:
    """Returns the protocol that the server switched to, if it did."""
    while isinstance(event := await server.receive(), h11.InformationalResponse | h11.Response):
        if event.status_code < 200 and client.http.their_http_version == b"1.0":
            continue
        codings = {value.lower() for name, value in event.headers if name == b"content-encoding"}
        if guarded and codings - {b"identity"}:
            raise ConnectionError(
                "the answer is compressed, so it cannot be checked for the secret"
            )
        headers = [(mask.whole(name), mask.whole(value)) for name, value in _end_to_end(event)]
        is_last = event.http_version == b"1.0" or client.http.their_state is h11.SEND_BODY
        if is_last and event.status_code >= 200:  # Or the client would try to use it again.
            headers = [header for header in headers if header[0].lower() != b"connection"]
            headers.append((b"Connection", b"close"))
        reason = mask.whole(event.reason)
        await client.send(
            type(event)(status_code=event.status_code, reason=reason, headers=headers)
        )
        if event.status_code == 101:
            return dict(event.headers).get(b"upgrade", b"").lower()
    while isinstance(event, h11.Data):
        if data := mask.feed(bytes(event.data)):  # An empty chunk would end the body.
            await client.send(h11.Data(data))
        event = await server.receive()
    if data := mask.flush():
        await client.send(h11.Data(data))
    await client.send(h11.EndOfMessage())
    return None


async def _masked(source: streams.Stream, sink: streams.Stream, mask: Mask) -> None:
    while data := await source.read():
        await sink.write(mask.feed(data))
    await sink.write(mask.flush())
    await sink.finish()


async def _masked_frames(source: streams.Stream, sink: streams.Stream, mask: Mask) -> None:
    """WebSocket (RFC 6455). Nothing is held past the end of a frame: the client waits for it."""
    while await source.fill():
        head = await source.read_exactly(2)
        length = await source.read_exactly({126: 2, 127: 8}.get(head[1], 0))
        await sink.write(head + length)
        left = int.from_bytes(length or head[1:])
        while left and (data := await source.read(left)):
            left -= len(data)
            await sink.write(mask.feed(data))
        await sink.write(mask.flush())
    await sink.finish()
