"""One client connection to the proxy, in HTTP, CONNECT or SOCKS5, or to the gateway."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import h11

from jail.features.network.owner import relay, sniffing, socks, streams, targets
from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.connector import Connector, NothingListens, Refused, Route
from jail.features.network.owner.credentials import Secret
from jail.features.network.owner.forwarding import Exchange
from jail.features.network.owner.peer import Peer
from jail.features.network.owner.request_gate import Passage, RequestGate
from jail.features.network.owner.streams import Stream, TlsStream
from jail.features.network.owner.trust import Trust
from jail.policy.hosts import Destination, normalise
from jail.text import printable

T = TypeVar("T")

HANDSHAKE_SECONDS = 30.0
_FIRST_LINE_SECONDS = 0.5


class ProxyConfig(NamedTuple):
    connector: Connector
    secrets: list[Secret]
    server_context: Callable[[str], ssl.SSLContext] | None
    trust: Trust
    gate: RequestGate
    callbacks: Callbacks


class _Request(NamedTuple):
    destination: Destination
    head: h11.Request
    path: bytes
    host: tuple[bytes, bytes]  # Its header.


class ClientConnection:
    def __init__(self, config: ProxyConfig, client: Stream, cleanup: contextlib.ExitStack) -> None:
        self._config, self._client, self._cleanup = config, client, cleanup

    async def run(self) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                is_socks = await self._peek(lambda start: start.startswith(socks.VERSION))
            if is_socks:
                await self._serve_socks()
            else:
                await self._serve_http(Peer(self._client, h11.SERVER))
        except Refused as refusal:
            await self._config.callbacks.refuse(refusal.denial)

    async def run_to(self, destination: Destination, route: Route) -> None:
        """For a client that takes us for `destination`."""
        try:
            await self._tunnel(destination, route)
        except Refused as refusal:
            await self._config.callbacks.refuse(refusal.denial)

    async def _peek(self, decide: Callable[[bytes], T]) -> T:
        """Read until `decide` has enough, and leave it all to be read again."""
        seen = b""
        try:
            while len(seen) <= sniffing.MAX_HELLO and (more := await self._client.read()):
                seen += more
                with contextlib.suppress(sniffing.Incomplete):
                    return decide(seen)
                await asyncio.sleep(0.005)  # A trickle of single bytes must not keep us parsing.
        finally:
            self._client.pending = seen + self._client.pending
        raise ConnectionResetError("the client said too little")

    async def _open(self, destination: Destination, *, tunnel: bool) -> Route:
        route = await self._config.connector.open(destination, self._client.activity, tunnel=tunnel)
        self._cleanup.close()  # The route of an earlier request.
        self._cleanup.enter_context(route.stream.sock)
        return route

    def _secrets_to_send(self, destination: Destination, far: Stream) -> list[Secret]:
        """None unless the proxy itself has verified the server."""
        if not isinstance(far, TlsStream):
            return []
        return [secret for secret in self._config.secrets if secret.is_for(destination)]

    def _secrets_to_mask(self, destination: Destination) -> list[Secret]:
        """All secrets if this is any credential's host: a service's hosts may share data."""
        secrets = self._config.secrets
        return secrets if any(secret.is_known_to(destination.host) for secret in secrets) else []

    async def _record_request(self, to: Destination, request: h11.Request, path: bytes) -> None:
        """Leaves out the query, which often holds tokens."""
        summary = f"{request.method[:20].decode()} {path.partition(b'?')[0][:200].decode()}"
        await self._config.callbacks.record("request", to, summary)

    async def _serve_socks(self) -> None:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            destination = await socks.read_request(self._client)
        try:
            route = await self._open(destination, tunnel=True)
        except Refused as refusal:
            await self._config.callbacks.refuse(refusal.denial)
            await self._client.write(socks.reply(socks.NOT_ALLOWED))
        except OSError:
            await self._client.write(socks.reply(socks.UNREACHABLE))
        else:
            await self._client.write(socks.reply(socks.SUCCEEDED))
            await self._tunnel(destination, route)

    async def _serve_http(
        self, client: Peer, tunnel: tuple[Destination, Route] | None = None
    ) -> None:
        """Serve HTTP, and answer each failure in HTTP."""
        try:
            if tunnel:
                await self._tunnelled_requests(client, *tunnel)
            else:
                await self._proxy_requests(client)
        except Refused as refusal:
            await self._config.callbacks.refuse(refusal.denial)
            await client.fail(403, "Forbidden", printable(str(refusal.denial)))
        except NothingListens:
            client.stream.reset_on_close()
        except (h11.ProtocolError, ValueError, OSError) as error:
            if client.http.their_state is h11.ERROR and isinstance(error, h11.ProtocolError):
                await client.fail(error.error_status_hint, "Bad Request", "malformed or oversized")
            elif isinstance(error, OSError):
                await client.fail(502, "Bad Gateway", printable(str(error) or "timed out"))
            elif isinstance(error, ValueError):
                await client.fail(400, "Bad Request", printable(str(error)))
            else:  # h11 quotes what it could not parse, and that could hold a secret.
                await client.fail(502, "Bad Gateway", "the server's answer was malformed")
        await _lingering_close(client.stream)

    async def _proxy_requests(self, client: Peer) -> None:
        reusable: tuple[tuple[Destination, bool], Route, Peer] | None = None
        while request := await _next_request(client):
            if request.method == b"CONNECT":
                await self._connect(client, Destination.parse(request.target.decode()))
                return
            destination, is_https, path = targets.whole_url(request)
            host, origin = targets.checked_host(request, destination), (destination, is_https)
            if reusable and reusable[0] == origin and reusable[1].stream.is_open_and_idle():
                _, route, server = reusable
            else:
                route, server = await self._open_server(destination, is_https)
            sent = _Request(destination, request, path, host)
            route, server = await self._pass_on(sent, client, route, server)
            reusable = (origin, route, server) if server.next_exchange() else None
            if not client.next_exchange():
                return

    async def _open_server(self, destination: Destination, is_https: bool) -> tuple[Route, Peer]:
        """Some clients, such as axios, send `GET https://...` and leave TLS to the proxy."""
        route = await self._open(destination, tunnel=is_https)
        if not is_https:
            return route, Peer(route.stream, h11.CLIENT)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            verified = await self._config.trust.handshake(destination, route.stream)
        return route, Peer(verified, h11.CLIENT)

    async def _tunnelled_requests(
        self, client: Peer, destination: Destination, route: Route
    ) -> None:
        """Serve requests in a tunnel. They get credentials only if the proxy terminated TLS."""
        server = Peer(route.stream, h11.CLIENT)
        while request := await _next_request(client):
            host = targets.checked_host(request, destination)
            if request.method == b"CONNECT" or not request.target.startswith((b"/", b"*")):
                raise Refused(
                    destination, "a request in the tunnel names a whole URL", targets.ANOTHER_NAME
                )
            sent = _Request(destination, request, request.target, host)
            route, server = await self._pass_on(sent, client, route, server)
            if not (server.next_exchange() and client.next_exchange()):
                return
            if not (client.has_unread or await _speaks_first(client.stream, server.stream)):
                return  # One of them closed it, so we do too.

    async def _pass_on(
        self, request: _Request, client: Peer, route: Route, server: Peer
    ) -> tuple[Route, Peer]:
        """Returns the connection that it has used."""
        destination, head, path, host = request
        extra, inject, conceal, passage = [host], [], [], Passage()
        if not route.inside:
            passage = await self._config.gate.admit(destination, head, path)
            if passage.has_waited:
                is_https = isinstance(server.stream, TlsStream)
                route, server = await self._open_server(destination, is_https)
            await self._record_request(destination, head, path)
            inject = self._secrets_to_send(destination, server.stream)
            conceal = self._secrets_to_mask(destination)
        if route.upstream:
            path = b"http://%s%s" % (str(destination).encode(), path.removeprefix(b"*"))
            extra += route.upstream.headers
        await Exchange(client, server, head, extra, passage, inject=inject, conceal=conceal).run(
            path
        )
        return route, server

    async def _connect(self, client: Peer, destination: Destination) -> None:
        if not isinstance(await client.receive(), h11.EndOfMessage):
            raise ValueError("CONNECT takes no body")
        route = await self._open(destination, tunnel=True)
        await client.send(
            h11.Response(status_code=200, reason="Connection established", headers=[])
        )
        client.detach()
        await self._tunnel(destination, route)

    async def _tunnel(self, destination: Destination, route: Route) -> None:
        async with relay.reset_on_error(self._client, route.stream):
            if route.inside:
                await relay.join(self._client, route.stream)
            elif route.upstream:
                await self._serve_http(Peer(self._client, h11.SERVER), (destination, route))
            elif self._config.gate.rules.table_for(destination) or any(
                secret.is_for(destination) for secret in self._config.secrets
            ):
                await self._intercept_tunnel(destination, route.stream)
            else:
                await self._relay_tunnel(destination, route.stream)

    async def _intercept_tunnel(self, destination: Destination, far: Stream) -> None:
        """For a host with a credential or rules, pass only HTTP/1, which the proxy can read."""
        rule = 'it has a credential, rules or "downloads only", and speaks neither TLS nor HTTP/1'
        unreadable = Refused(destination, rule, "keep those to its HTTP and HTTPS ports")
        if not await _speaks_first(self._client, far):
            if far.pending:
                raise unreadable
        elif await self._peek(sniffing.is_tls):
            await self._check_server_name(destination)
            await self._terminate_tls(destination, far)
        else:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if not await self._peek(sniffing.is_http):
                    raise unreadable
            await self._serve_http(Peer(self._client, h11.SERVER), (destination, Route(far)))

    async def _relay_tunnel(self, destination: Destination, far: Stream) -> None:
        if not await _speaks_first(self._client, far):
            # The server spoke first, as in SSH. A TLS hello that follows is still checked.
            await relay.join(self._client, far, outbound=self._relay_checking_tls(destination, far))
        elif await self._peek(sniffing.is_tls):
            await self._check_server_name(destination)
            if self._secrets_to_mask(destination):  # Any of its ports may repeat a credential.
                await self._terminate_tls(destination, far)
            else:
                await relay.join(self._client, far)
        elif destination.port == 80 or await self._is_http():
            await self._serve_http(Peer(self._client, h11.SERVER), (destination, Route(far)))
        else:
            await relay.join(self._client, far, outbound=self._relay_unless_http(destination, far))

    async def _is_http(self) -> bool:
        """Another protocol may never end its first line, so this does not wait long."""
        with contextlib.suppress(TimeoutError, ConnectionResetError):
            async with asyncio.timeout(_FIRST_LINE_SECONDS):
                return await self._peek(sniffing.is_http)
        return False

    async def _relay_unless_http(self, destination: Destination, far: Stream) -> None:
        """Pass on what did not look like HTTP, unless its first line turns out to be."""
        seen = b""
        while await self._client.fill():
            seen = sniffing.shortened(seen) + self._client.pending
            with contextlib.suppress(sniffing.Incomplete):
                if sniffing.is_http(seen):
                    rule = "an HTTP request line was too slow or too long to be checked"
                    raise Refused(destination, rule, "use an ordinary HTTP client")
                break
            await far.write(await self._client.read(len(self._client.pending)))
        await relay.pump(self._client, far)

    async def _relay_checking_tls(self, destination: Destination, far: Stream) -> None:
        if await self._client.fill() and await self._peek(sniffing.is_tls):
            await self._check_server_name(destination)
            if self._secrets_to_mask(destination):
                rule = "its host has a credential, and the server spoke before the TLS hello"
                raise Refused(
                    destination, rule, "reach this port from a jail without the credential"
                )
        await relay.pump(self._client, far)

    async def _check_server_name(self, destination: Destination) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                given = await self._peek(sniffing.server_name)
            name = given and normalise(given)
        except ValueError as error:
            raise Refused(destination, str(error), "use an ordinary TLS client") from None
        if name and not destination.is_same_server(Destination(name, destination.port)):
            raise Refused(destination, f"the TLS server name is {name}", targets.ANOTHER_NAME)

    async def _terminate_tls(self, destination: Destination, far: Stream) -> None:
        assert self._config.server_context
        near = TlsStream(self._client, self._config.server_context(destination.host), None)
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            verified = await self._config.trust.handshake(destination, far)
            await near.handshake()
        await self._serve_http(Peer(near, h11.SERVER), (destination, Route(verified)))


async def _next_request(client: Peer) -> h11.Request | None:
    if not client.has_unread:  # The client may idle between requests, so no timeout yet.
        await client.stream.fill()
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        event = await client.receive()
    if not isinstance(event, h11.Request):
        return None
    if not event.http_version.startswith(b"1."):  # h11 takes HTTP/2's preface for a request.
        raise ValueError("only HTTP/1.0 and HTTP/1.1 are spoken here")
    return event


async def _speaks_first(near: Stream, far: Stream) -> bool:
    """Wait for either to speak or to end. True if `near` has spoken."""
    if not near.pending:
        await streams.together(near.fill(), far.fill(), until=asyncio.FIRST_COMPLETED)
    return bool(near.pending)


async def _lingering_close(stream: Stream) -> None:
    """Drain the request first: closing with data unread sends a reset, which loses our answer."""
    if stream.tcp.will_reset:
        return
    with contextlib.suppress(OSError):
        await stream.finish()
        async with asyncio.timeout(1):
            while await stream.read():
                continue
