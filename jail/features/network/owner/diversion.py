"""The routes and nftables rules that bring a jail's connections to its gateway.

The first packet of each connection waits in a queue until the gateway has reached the real server.
So `connect` succeeds, fails or waits as it would on a real network.

A plain redirect would make every `connect` succeed, and asking the user at the lookup would outlast
the resolver's five seconds.
"""

import enum
import socket
from collections.abc import Callable, Collection
from typing import NamedTuple

from jail.features.loopback import addresses
from jail.linux import netfilter, routes
from jail.policy.hosts import ANY_PORT

_LOOPBACK: dict[int, str] = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
# No service has these ports. One that the kernel picked could be that of a server which the jail
# starts, or of the host's server that it may reach.
_CLOSED_PORT, _GATEWAY_PORT = 1, 2


class Way(enum.IntEnum):
    """The mark with which a packet leaves the queue."""

    OWN = 0  # On to the jail's own server, if there is one.
    GATEWAY = 1
    REFUSED = 2


class Diversion(NamedTuple):
    queue: socket.socket
    listeners: list[socket.socket]


def install(
    routing: socket.socket,
    queue: socket.socket,
    inside: Callable[[int], socket.socket],
    loopback_ports: Collection[int],
) -> Diversion:
    """Raises OSError if the kernel cannot do it. `loopback_ports` may mean the host's."""
    listeners = [_listen(inside, socket.AF_INET)]
    try:
        if _has_ipv6(routing):
            listeners.append(_listen(inside, socket.AF_INET6))
        netfilter.listen_to_queue(queue)
        try:
            netfilter.install(queue, _filters(loopback_ports, as_iptables=False), _redirects())
        except FileNotFoundError:
            netfilter.install(queue, _filters(loopback_ports, as_iptables=True), _redirects())
        for address, _ in zip(addresses.OWN, listeners, strict=False):
            routes.add_default(routing, address)
    except BaseException:
        for listener in listeners:
            listener.close()
        raise
    return Diversion(queue, listeners)


def _has_ipv6(routing: socket.socket) -> bool:
    """The launcher has added this address wherever that works."""
    try:
        routes.add_address(routing, addresses.OWN[1])
    except OSError as error:
        return isinstance(error, FileExistsError)
    return True


def _listen(inside: Callable[[int], socket.socket], family: int) -> socket.socket:
    sock = inside(family)
    try:
        sock.bind((_LOOPBACK[family], _GATEWAY_PORT))
        sock.listen(1024)
        sock.setblocking(False)
    except BaseException:
        sock.close()
        raise
    return sock


def _filters(loopback_ports: Collection[int], *, as_iptables: bool) -> list[bytes]:
    opens, wait = netfilter.opens_a_connection(), netfilter.queue(as_iptables=as_iptables)
    if ANY_PORT in loopback_ports:
        return [opens + wait]
    own = [(socket.AF_INET, b"\x7f"), *map(routes.packed, ("::1", *addresses.OWN))]
    return [
        *(opens + netfilter.goes_to_port(port) + wait for port in loopback_ports),
        *(netfilter.goes_to(*prefix) + netfilter.accept() for prefix in own),
        opens + wait,
    ]


def _redirects() -> list[bytes]:
    ports = {Way.REFUSED: _CLOSED_PORT, Way.GATEWAY: _GATEWAY_PORT}
    return [
        netfilter.opens_a_connection() + netfilter.has_mark(way) + netfilter.redirect(port)
        for way, port in ports.items()
    ]
