"""Connections of clients that know no proxy. Each takes the proxy's path, with the same checks."""

import asyncio
import collections
import contextlib
import functools
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from jail.features.network.owner.client_connection import ClientConnection, ProxyConfig
from jail.features.network.owner.connector import Refused
from jail.features.network.owner.diversion import Diversion, Way
from jail.features.network.owner.streams import Activity, Stream
from jail.linux import netfilter
from jail.policy.hosts import Destination

_TIME_TO_ARRIVE = 10.0  # The client may have given up while its packet waited.
_SO_ORIGINAL_DST = 80

Address = tuple[str, int]
Work = Callable[[Activity], Awaitable[None]]


class Attempt(NamedTuple):
    """One `connect` in the jail."""

    source: bytes
    target: Address


class Gateway:
    """`meaning` gives what an address stands for, or None if it is the jail's own.

    `start` runs a connection's work within the jail's caps.
    """

    def __init__(
        self,
        diversion: Diversion,
        config: ProxyConfig,
        meaning: Callable[[str, int], Destination | None],
        start: Callable[[Work], None],
    ) -> None:
        self._diversion, self._config, self._meaning, self._start = (
            diversion,
            config,
            meaning,
            start,
        )
        self._undecided: set[Attempt] = set()
        # Any client of one target can have any of the connections that were made to it.
        self._expected = collections.defaultdict[Address, list[asyncio.Future[socket.socket]]](list)
        self._loop = loop = asyncio.get_running_loop()
        loop.add_reader(diversion.queue, self._take_packets)
        for listener in diversion.listeners:
            loop.add_reader(listener, self._accept, listener)

    def _take_packets(self) -> None:
        queue = self._diversion.queue
        for packet, start in netfilter.queued(queue):
            attempt = _attempt(start)
            if attempt is None or attempt in self._undecided:  # TCP has sent it again.
                netfilter.drop(queue, packet)
            elif destination := self._meaning(*attempt.target):
                self._undecided.add(attempt)
                self._start(functools.partial(self._serve, packet, attempt, destination))
            else:
                netfilter.release(queue, packet, Way.OWN)

    async def _serve(
        self, packet: bytes, attempt: Attempt, destination: Destination, activity: Activity
    ) -> None:
        config, queue = self._config, self._diversion.queue
        try:
            route = await config.connector.open_for_gateway(destination, activity)
        except BaseException as error:
            if isinstance(error, Refused):  # First, so that the command's result has it.
                await config.callbacks.refuse(error.denial)
            netfilter.release(queue, packet, Way.REFUSED)
            if isinstance(error, Refused):
                return
            raise
        finally:
            self._undecided.discard(attempt)
        with contextlib.ExitStack() as routes:
            routes.enter_context(route.stream.sock)
            with await self._arrival(packet, attempt.target) as sock:
                connection = ClientConnection(config, Stream(sock, activity), routes)
                await connection.run_to(destination, route)

    async def _arrival(self, packet: bytes, target: Address) -> socket.socket:
        arrival: asyncio.Future[socket.socket] = self._loop.create_future()
        self._expected[target].append(arrival)
        try:
            netfilter.release(self._diversion.queue, packet, Way.GATEWAY)
            async with asyncio.timeout(_TIME_TO_ARRIVE):
                return await arrival
        except BaseException:
            if arrival.done() and not arrival.cancelled():
                arrival.result().close()
            raise
        finally:
            self._expected[target].remove(arrival)
            if not self._expected[target]:
                del self._expected[target]

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except OSError:  # The caller has no descriptor left, or the client has gone.
            self._loop.remove_reader(listener)
            self._loop.call_later(0.02, self._listen_again, listener)
            return
        with contextlib.suppress(OSError):
            for arrival in reversed(self._expected.get(_original_target(sock), ())):
                if not arrival.done():
                    arrival.set_result(sock)
                    return
        sock.close()

    def _listen_again(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, listener)

    def stop(self) -> None:
        for sock in (self._diversion.queue, *self._diversion.listeners):
            self._loop.remove_reader(sock)


def _attempt(packet: bytes) -> Attempt | None:
    """The jail's kernel made this packet. None if it has IPv6 options, which no client needs."""
    if packet[0] >> 4 == 4:
        family, source, target = socket.AF_INET, packet[12:16], packet[16:20]
        ports = packet[(packet[0] & 15) * 4 :][:4]
    elif packet[6] == socket.IPPROTO_TCP:
        family, source, target, ports = socket.AF_INET6, packet[8:24], packet[24:40], packet[40:44]
    else:
        return None
    address = socket.inet_ntop(family, target)
    return Attempt(source + ports[:2], (address, int.from_bytes(ports[2:])))


def _original_target(sock: socket.socket) -> Address:
    is_four = sock.family == socket.AF_INET
    raw = sock.getsockopt(socket.SOL_IP if is_four else socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
    return socket.inet_ntop(sock.family, raw[4:8] if is_four else raw[8:24]), int.from_bytes(
        raw[2:4]
    )
