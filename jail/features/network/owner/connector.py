"""Deciding where a jail may connect, and connecting to exactly that."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import NamedTuple

import h11

from jail.features.network.owner import streams
from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.peer import Peer
from jail.features.network.owner.streams import Activity, Stream
from jail.features.network.owner.upstream import Upstream, Upstreams
from jail.features.network.request_rules import RequestRules
from jail.linux import listeners
from jail.policy.hosts import Decision, Destination, Pattern, Rules, address_of, is_own_name
from jail.policy.options import Approval
from jail.reasons import Reason
from jail.result import Denial
from jail.threads import in_thread

_MOST_QUESTIONS = 32


class Refused(Exception):
    def __init__(
        self,
        destination: Destination | str,
        rule: str,
        hint: str,
        reason: Reason = Reason.DENIED,
        fix: tuple[str, ...] = (),
    ) -> None:
        self.denial = Denial("network", str(destination), rule, hint, reason, fix)


class NothingListens(ConnectionRefusedError):
    """On a port of the jail's own loopback. An answer in HTTP would pass for a server's."""


class Route(NamedTuple):
    stream: Stream
    upstream: Upstream | None = None  # Set if `stream` leads to the host's proxy.
    inside: bool = False  # It leads back to the jail's own loopback.


def resolve(destination: Destination) -> list[str]:
    if address_of(destination.host):
        return [destination.host]
    if is_own_name(destination.host):
        return ["127.0.0.1", "::1"]
    found = socket.getaddrinfo(destination.host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


async def _resolved(destination: Destination) -> list[str]:
    if address_of(destination.host) or destination.is_loopback:
        return resolve(destination)
    return await in_thread(lambda: resolve(destination))


def allowed_addresses(rules: Rules, destination: Destination, addresses: list[str]) -> list[str]:
    """The addresses that may be used. Raises Refused if the name has only others."""
    decisions = {address: rules.by_address(destination, address) for address in addresses}
    usable = [address for address, decision in decisions.items() if decision.allowed]
    if addresses and not usable:
        first = decisions[addresses[0]]
        raise Refused(destination, first.rule, first.hint, fix=first.fix)
    return usable


def refuse_second_name(rules: RequestRules, destination: Destination, addresses: list[str]) -> None:
    """A private server's address is listed beside its name, and must not escape its rules."""
    for host in () if rules.table_for(destination) else rules.ruled_hosts(destination.port):
        if address_of(host) or address_of(destination.host):
            other = Destination(host, destination.port)
            with contextlib.suppress(OSError):
                if set(addresses) & set(resolve(other)):
                    rule = f"it is the same server as {other}, which has rules for requests"
                    raise Refused(destination, rule, f"connect to {other}")


async def dial(
    addresses: list[str],
    port: int,
    activity: Activity,
    make: Callable[[int], socket.socket] | None = None,
) -> Stream:
    """Connect to the first address that answers. `make` supplies sockets of another namespace."""
    failure = OSError("it has no address")
    for address in addresses[:8]:
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            sock = await in_thread(lambda: make(family)) if make else socket.socket(family)  # noqa: B023
            return await streams.connect(sock, address, port, activity)
        except OSError as error:
            failure = error
    raise failure


class Connector:
    """`inside` makes a socket of the jail's, and `own_port` is the proxy's there."""

    def __init__(
        self,
        rules: Rules,
        requests: RequestRules,
        upstreams: Upstreams | None,
        callbacks: Callbacks,
        inside: Callable[[int], socket.socket],
        own_port: int | None,
    ) -> None:
        self._rules, self._requests = rules, requests
        self._upstreams, self._callbacks = upstreams, callbacks
        self._inside, self._own_port = inside, own_port
        self._asked: set[Destination] = set()
        self._asking = asyncio.Lock()

    async def open(self, destination: Destination, activity: Activity, *, tunnel: bool) -> Route:
        """Raises Refused, or OSError if an allowed destination cannot be reached."""
        is_named = self._rules.names_loopback(destination)
        if destination.is_loopback and not is_named and destination.port != self._own_port:
            with contextlib.suppress(OSError):  # Some clients proxy even the jail's own servers.
                stream = await dial(resolve(destination), destination.port, activity, self._inside)
                return Route(stream, inside=True)
            if not listeners.serves_localhost(destination.port):  # Nor can the host's be meant.
                raise NothingListens
        return await self._open_outside(destination, activity, tunnel=tunnel)

    async def open_for_gateway(self, destination: Destination, activity: Activity) -> Route:
        """A company's proxy often refuses a tunnel to port 80, so that port gets whole URLs."""
        return await self._open_outside(destination, activity, tunnel=destination.port != 80)

    async def _open_outside(
        self, destination: Destination, activity: Activity, *, tunnel: bool
    ) -> Route:
        decision = self._rules.by_name(destination)
        is_unlisted = decision.askable
        if is_unlisted and (approval := await self._callbacks.remembered(destination)):
            await self._callbacks.record("approval", destination, "remembered")
            self._allow(destination, approval)
            decision = self._rules.by_name(destination)
        elif is_unlisted and self._callbacks.can_ask:
            decision = await self._ask_once(destination)
        if not decision.allowed:
            reason = Reason.NOT_GRANTED if is_unlisted else Reason.DENIED
            raise Refused(destination, decision.rule, decision.hint, reason, decision.fix)
        upstream = self._upstreams.choose(destination, tunnel=tunnel) if self._upstreams else None
        try:
            addresses = await _resolved(destination)
        except OSError:
            if not upstream:  # Behind a proxy, often only the proxy can resolve.
                raise
            addresses = []
        addresses = allowed_addresses(self._rules, destination, addresses)
        if self._requests.ruled_hosts(destination.port):
            await in_thread(lambda: refuse_second_name(self._requests, destination, addresses))
        await self._callbacks.record("network", destination, "allowed")
        if not upstream:
            return Route(await dial(addresses, destination.port, activity))
        proxy_addresses = await _resolved(upstream.server)
        stream = await dial(proxy_addresses, upstream.server.port, activity)
        if not tunnel:
            return Route(stream, upstream)
        try:
            await _request_tunnel(stream, upstream, destination)
        except BaseException:
            stream.sock.close()
            raise
        return Route(stream)

    def _allow(self, destination: Destination, approval: Approval) -> None:
        if approval == "downloads":  # First, so that no connection slips between.
            self._requests.downloads_only.add(destination)
        self._rules.allow.append(Pattern(*destination))

    async def _ask_once(self, destination: Destination) -> Decision:
        """One question at a time, once for each destination, and only so many in all."""
        async with self._asking:
            if destination not in self._asked and len(self._asked) < _MOST_QUESTIONS:
                self._asked.add(destination)
                approved = await self._callbacks.ask(destination)
                if approved is None:
                    self._asked.remove(destination)
                    return self._rules.by_name(destination)
                outcome = {True: "approved", "downloads": "downloads"}.get(approved, "declined")
                await self._callbacks.record("approval", destination, outcome)
                if approved:
                    self._allow(destination, approved)
        return self._rules.by_name(destination)


async def _request_tunnel(stream: Stream, upstream: Upstream, destination: Destination) -> None:
    peer, authority = Peer(stream, h11.CLIENT), str(destination).encode()
    headers = [(b"Host", authority), *upstream.headers]
    await peer.send(
        h11.Request(method="CONNECT", target=authority, headers=headers), h11.EndOfMessage()
    )
    while isinstance(answer := await peer.receive(), h11.InformationalResponse):
        continue
    if not isinstance(answer, h11.Response) or answer.status_code // 100 != 2:
        raise ConnectionRefusedError(
            f"the host's proxy answered {getattr(answer, 'status_code', '')}"
        )
    peer.detach()
