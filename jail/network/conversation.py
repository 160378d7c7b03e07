"""One client connection to the proxy, in HTTP, CONNECT or SOCKS5."""

import asyncio
import contextlib
import re
import ssl
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import h11

from jail.network import greeting, relay, socks, streams
from jail.network.credentials import Secret
from jail.network.forwarding import Exchange
from jail.network.gatekeeper import Gatekeeper, Refused, Route
from jail.network.peer import Peer
from jail.network.streams import Stream, TlsStream
from jail.policy.hosts import Destination, address_of, normalise
from jail.result import Denial
from jail.text import printable

T = TypeVar("T")

GREETING_SECONDS = 30.0
_FIRST_LINE_SECONDS = 0.5
_URL = re.compile(rb"http://([^/?#@]+)([/?].*)?", re.I)
_ANOTHER_NAME = "connect to the name that you mean; that one must be allowed itself"


class Setting(NamedTuple):
    gatekeeper: Gatekeeper
    secrets: list[Secret]
    answer_as: Callable[[str], ssl.SSLContext] | None
    trust: ssl.SSLContext | None
    refuse: Callable[[Denial], None]
    requested: Callable[[Destination, str], None]


class Conversation:
    def __init__(self, setting: Setting, client: Stream, cleanup: contextlib.ExitStack) -> None:
        self._setting, self._client, self._cleanup = setting, client, cleanup

    async def run(self) -> None:
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                is_socks = await self._peek(lambda start: start.startswith(socks.VERSION))
            await (self._socks() if is_socks else self._answering(Peer(self._client, h11.SERVER)))
        except Refused as refusal:
            self._setting.refuse(refusal.denial)

    async def _peek(self, decide: Callable[[bytes], T]) -> T:
        """Read until `decide` has enough, and leave it all to be read again."""
        seen = b""
        try:
            while len(seen) <= greeting.MAX_HELLO and (more := await self._client.read()):
                seen += more
                with contextlib.suppress(greeting.Incomplete):
                    return decide(seen)
                await asyncio.sleep(0.005)  # A trickle of single bytes must not keep us parsing.
        finally:
            self._client.pending = seen + self._client.pending
        raise ConnectionResetError("the client said too little")

    async def _open(self, destination: Destination, *, tunnel: bool) -> Route:
        route = await self._setting.gatekeeper.open(
            destination, self._client.activity, tunnel=tunnel
        )
        self._cleanup.close()  # The route of an earlier request.
        self._cleanup.enter_context(route.stream.sock)
        return route

    def _to_conceal(self, destination: Destination) -> list[Secret]:
        """Every secret, if the host knows one: a service may share what its hosts were sent."""
        secrets = self._setting.secrets
        return secrets if any(secret.is_known_to(destination.host) for secret in secrets) else []

    async def _socks(self) -> None:
        async with asyncio.timeout(GREETING_SECONDS):
            destination = await socks.read_request(self._client)
        try:
            route = await self._open(destination, tunnel=True)
        except Refused as refusal:
            self._setting.refuse(refusal.denial)
            await self._client.write(socks.reply(socks.NOT_ALLOWED))
        except OSError:
            await self._client.write(socks.reply(socks.UNREACHABLE))
        else:
            await self._client.write(socks.reply(socks.SUCCEEDED))
            await self._tunnel(destination, route)

    async def _answering(
        self, client: Peer, bound: tuple[Destination, Stream] | None = None
    ) -> None:
        """Serve HTTP, and answer each failure in HTTP."""
        try:
            await (self._bound_requests(client, *bound) if bound else self._requests(client))
        except Refused as refusal:
            self._setting.refuse(refusal.denial)
            await client.fail(403, "Forbidden", printable(str(refusal.denial)))
        except (h11.ProtocolError, ValueError, OSError) as error:
            if client.http.their_state is h11.ERROR and isinstance(error, h11.ProtocolError):
                await client.fail(error.error_status_hint, "Bad Request", "malformed or oversized")
            elif isinstance(error, OSError):
                await client.fail(502, "Bad Gateway", printable(str(error) or "timed out"))
            elif isinstance(error, ValueError):
                await client.fail(400, "Bad Request", printable(str(error)))
            else:  # h11 quotes what it could not parse, and that could hold a secret.
                await client.fail(502, "Bad Gateway", "the server's answer was malformed")
        await _let_it_read(client.stream)

    async def _requests(self, client: Peer) -> None:
        reusable: tuple[Destination, Route, Peer] | None = None
        while request := await _next_request(client):
            if request.method == b"CONNECT":
                await self._connect(client, Destination.parse(request.target.decode()))
                return
            if not (url := _URL.fullmatch(request.target)):
                raise ValueError("this is a proxy: send a whole http:// URL, or use CONNECT")
            destination, path = Destination.parse(url[1].decode(), 80), _path(request, url[2])
            host = _checked_host(request, destination)
            if reusable and reusable[0] == destination and reusable[1].stream.is_quiet():
                _, route, server = reusable
            else:
                route = await self._open(destination, tunnel=False)
                server = Peer(route.stream, h11.CLIENT)
            extra = [host]
            if not route.inside:
                self._setting.requested(destination, _summary(request, path))
            if route.upstream:
                path = b"http://%s%s" % (str(destination).encode(), path.removeprefix(b"*"))
                extra += route.upstream.headers
            conceal = [] if route.inside else self._to_conceal(destination)
            await Exchange(client, server, request, extra, conceal=conceal).run(path)
            reusable = (destination, route, server) if server.next_exchange() else None
            if not client.next_exchange():
                return

    async def _bound_requests(self, client: Peer, destination: Destination, far: Stream) -> None:
        """Requests inside a tunnel. Only through TLS that we ended do they get credentials."""
        server, secure = Peer(far, h11.CLIENT), isinstance(far, TlsStream)
        secrets = [
            secret for secret in self._setting.secrets if secure and secret.is_for(destination)
        ]
        conceal = self._to_conceal(destination)
        while request := await _next_request(client):
            host = _checked_host(request, destination)
            if request.method == b"CONNECT" or not request.target.startswith((b"/", b"*")):
                raise Refused(
                    destination, "a request in the tunnel names a whole URL", _ANOTHER_NAME
                )
            self._setting.requested(destination, _summary(request, request.target))
            exchange = Exchange(client, server, request, [host], inject=secrets, conceal=conceal)
            await exchange.run(request.target)
            if not (server.next_exchange() and client.next_exchange()):
                return
            if not (client.has_unread or await _speaks_first(client.stream, far)):
                return  # One of them closed it, so we do too.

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
            elif any(secret.is_for(destination) for secret in self._setting.secrets):
                await self._read_tunnel(destination, route.stream)
            else:
                await self._pass_tunnel(destination, route.stream)

    async def _read_tunnel(self, destination: Destination, far: Stream) -> None:
        """To a credential's host, only what the proxy can read: HTTP/1, with or without TLS."""
        if not await _speaks_first(self._client, far):
            if far.pending:
                rule = "it has a credential, and speaks neither TLS nor HTTP"
                raise Refused(destination, rule, "list only HTTPS ports in the credential's hosts")
        elif await self._peek(greeting.is_tls):
            await self._check_server_name(destination)
            await self._terminate(destination, far)
        else:
            await self._answering(Peer(self._client, h11.SERVER), (destination, far))

    async def _pass_tunnel(self, destination: Destination, far: Stream) -> None:
        if not await _speaks_first(self._client, far):
            # As with SSH, or a client that only listens. A later TLS hello is still checked.
            await relay.join(self._client, far, forth=self._pass_on(destination, far))
        elif await self._peek(greeting.is_tls):
            await self._check_server_name(destination)
            await relay.join(self._client, far)
        elif destination.port == 80 or await self._is_http():
            await self._answering(Peer(self._client, h11.SERVER), (destination, far))
        else:
            await relay.join(self._client, far, forth=self._watch(destination, far))

    async def _is_http(self) -> bool:
        """Another protocol may never end its first line, so this does not wait long."""
        with contextlib.suppress(TimeoutError, ConnectionResetError):
            async with asyncio.timeout(_FIRST_LINE_SECONDS):
                return await self._peek(greeting.is_http)
        return False

    async def _watch(self, destination: Destination, far: Stream) -> None:
        """Pass on what did not look like HTTP, unless its first line turns out to be."""
        seen = b""
        while await self._client.fill():
            seen = greeting.abridged(seen) + self._client.pending
            with contextlib.suppress(greeting.Incomplete):
                if greeting.is_http(seen):
                    rule = "an HTTP request line was too slow or too long to be checked"
                    raise Refused(destination, rule, "use an ordinary HTTP client")
                break
            await far.write(await self._client.read(len(self._client.pending)))
        await relay.pump(self._client, far)

    async def _pass_on(self, destination: Destination, far: Stream) -> None:
        if await self._client.fill() and await self._peek(greeting.is_tls):
            await self._check_server_name(destination)
        await relay.pump(self._client, far)

    async def _check_server_name(self, destination: Destination) -> None:
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                given = await self._peek(greeting.server_name)
            name = given and normalise(given)
        except ValueError as error:
            raise Refused(destination, str(error), "use an ordinary TLS client") from None
        if name != destination.host and not (name is None and address_of(destination.host)):
            raise Refused(destination, f"the TLS server name is {name or 'missing'}", _ANOTHER_NAME)

    async def _terminate(self, destination: Destination, far: Stream) -> None:
        assert self._setting.answer_as and self._setting.trust
        near = TlsStream(self._client, self._setting.answer_as(destination.host), None)
        verified = TlsStream(far, self._setting.trust, destination.host)
        async with asyncio.timeout(GREETING_SECONDS):
            try:
                await verified.handshake()
            except ssl.SSLCertVerificationError as error:
                rule = f"its certificate is not trusted ({error.verify_message})"
                raise Refused(destination, rule, "name its CA in SSL_CERT_FILE") from None
            await near.handshake()
        await self._answering(Peer(near, h11.SERVER), (destination, verified))


async def _next_request(client: Peer) -> h11.Request | None:
    if not client.has_unread:  # Between requests it may idle.
        await client.stream.fill()
    async with asyncio.timeout(GREETING_SECONDS):
        event = await client.receive()
    if not isinstance(event, h11.Request):
        return None
    if not event.http_version.startswith(b"1."):  # h11 takes HTTP/2's preface for a request.
        raise ValueError("only HTTP/1.0 and HTTP/1.1 are spoken here")
    return event


def _checked_host(request: h11.Request, destination: Destination) -> tuple[bytes, bytes]:
    given = dict(request.headers).get(b"host", str(destination).encode())
    named = Destination.parse(given.decode(), destination.port)
    if named != destination:
        raise Refused(destination, f"the Host header is {named}", _ANOTHER_NAME)
    return b"Host", given


def _path(request: h11.Request, given: bytes | None) -> bytes:
    """What follows the host in a whole URL, as its server expects it (RFC 9112, 3.2)."""
    if not given:
        return b"*" if request.method == b"OPTIONS" else b"/"
    return given if given.startswith(b"/") else b"/" + given


def _summary(request: h11.Request, path: bytes) -> str:
    """Without the query, where tokens often travel."""
    return f"{request.method[:20].decode()} {path.partition(b'?')[0][:200].decode()}"


async def _speaks_first(near: Stream, far: Stream) -> bool:
    """Wait for either to speak or to end. True if `near` has spoken."""
    if not near.pending:
        await streams.together(near.fill(), far.fill(), until=asyncio.FIRST_COMPLETED)
    return bool(near.pending)


async def _let_it_read(stream: Stream) -> None:
    """Closing with its request unread would reset the connection, and lose our answer."""
    if stream.tcp.will_reset:
        return
    with contextlib.suppress(OSError):
        await stream.finish()
        async with asyncio.timeout(1):
            while await stream.read():
                continue
