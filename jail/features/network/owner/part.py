"""An owner's side of a jail's network. The proxy is loaded and started by its first client."""

import contextlib
import functools
import os
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from jail.errors import SetupError
from jail.features.loopback import addresses
from jail.features.loopback.owner.part import NameServer
from jail.features.network import publishing
from jail.features.network.owner import diversion
from jail.features.network.owner.diversion import Diversion
from jail.features.network.owner.host_loopback import HostLoopback
from jail.features.network.owner.names import Names
from jail.features.network.owner.setup import Setup
from jail.linux import listeners
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening, Part
from jail.owner.waiter import Waiter
from jail.policy.hosts import ANY_PORT, Destination, normalise
from jail.protocol.client import Description
from jail.protocol.launcher import OpenSocket
from jail.protocol.spec import Supplied
from jail.result import Denial

if TYPE_CHECKING:
    from jail.features.network.owner.proxy import Handler, Proxy

NO_GATEWAY = (
    "this host gives jails no gateway, so only programs that use $HTTPS_PROXY reach the network; "
    "`jail doctor` prints the fix"
)


class Network(Part):
    _launcher: Launcher
    _own_listeners: socket.socket  # For asking the kernel about them.

    def __init__(self, opening: Opening) -> None:
        self._setup = setup = Setup(opening)
        self._decisions, self._own_ports = setup.decisions, opening.plan.spec.listen
        self._names = Names(setup.rules, setup.decisions.may_allow)
        self._host_loopback = HostLoopback(setup)
        self._lock = threading.RLock()
        self._waiter: Waiter | None = None
        self._is_closed = False
        self._proxy: Proxy | None = None
        self._agent: Handler | None = None
        self._sockets: set[socket.socket] = set()  # Those that the proxy does not have yet.
        self._kernel: tuple[socket.socket, socket.socket] | None = None  # Until they are used.
        self._diversion: Diversion | None = None
        self._handlers: dict[int, Callable[[], None]] = {}
        self._published: dict[int, int] = {}  # The host's port for each of the jail's.
        if setup.planned.proxy_port:
            name_server = next(part for part in opening.parts if isinstance(part, NameServer))
            name_server.address_of = self._address_of
        try:
            for ports in setup.profile.published_ports:
                self._publish(*ports)
            if setup.profile.ask:
                self._sockets.add(control := publishing.listen(opening.jail_id))
                self._handlers[control.fileno()] = functools.partial(
                    publishing.answer, control, self._publish_later, self._published
                )
        except BaseException:
            self._close_sockets()
            raise

    def supply(self, supplied: Supplied) -> Supplied:
        return self._setup.supply(supplied)

    def describe(self, description: Description) -> None:
        description.published = self._published

    def start(self, launcher: Launcher) -> None:
        self._launcher, profile, planned = launcher, self._setup.profile, self._setup.planned
        given = {
            name: socket.socket(fileno=launcher.sockets.pop(name))
            for name in list(launcher.sockets)
        }
        self._sockets.update(given.values())
        for port in profile.ports:
            self._at_first_use(given[str(port)], functools.partial(_forward_out, port))
        if planned.proxy_port:
            self._at_first_use(given[str(planned.proxy_port)], lambda p, s: p.serve_as_proxy(s))
        if "agent" in given:
            self._at_first_use(given["agent"], self._serve_agent)
        if "netfilter" in given:
            self._kernel = given["routes"], given["netfilter"]
            self._own_listeners = given["listeners"]
        if self._needs_no_lookup() and not self.divert():
            self._listen_for_hosts_loopback()
        self._waiter = Waiter("jail-network", self._handlers, self._close_sockets)

    def _needs_no_lookup(self) -> bool:
        """Whether a client may get through by an address. If not, the gateway can wait."""
        names_only = all(pattern.is_a_name for pattern in self._setup.rules.allow)
        others = self._decisions.may_allow_any or self._decisions.stored_at_launch
        return bool(others or self._host_loopback.ports or not names_only)

    def _at_first_use(
        self, sock: socket.socket, serve: "Callable[[Proxy, socket.socket], None]"
    ) -> None:
        def hand_over() -> None:
            with self._lock:
                if not self._is_closed:
                    serve(self._started(), sock)
                    self._sockets.discard(sock)
                del self._handlers[fd]

        self._sockets.add(sock)
        self._handlers[fd := sock.fileno()] = hand_over

    def _started(self) -> "Proxy":
        if self._proxy is None:
            from jail.features.network.owner import serving

            self._proxy, self._agent = serving.start(self._setup, self._socket_inside)
        return self._proxy

    def _serve_agent(self, proxy: "Proxy", listener: socket.socket) -> None:
        assert self._agent is not None
        proxy.serve(listener, self._agent)

    def _socket_inside(self, family: int) -> socket.socket:
        """A new socket of the jail's network namespace."""
        return socket.socket(fileno=self._launcher.call(OpenSocket(int(family)))[1][0])

    def _address_of(self, name: str) -> str | None:
        """The name server's thread asks."""
        found = self._names.address_of(name)
        if isinstance(found, Denial):
            self._decisions.refuse_lookup(found)
            return None
        if self.divert():
            return found
        self._decisions.note(NO_GATEWAY)
        return None

    def divert(self) -> bool:
        """Whether the jail has a gateway. Only the first call tries."""
        with self._lock:
            kernel, self._kernel = self._kernel, None
            if kernel and not self._is_closed:
                try:
                    if ports := self._host_loopback.ports:
                        listeners.addresses(self._own_listeners, 1)  # `_meaning` will need it.
                    self._diversion = diversion.install(*kernel, self._socket_inside, ports)
                except (OSError, SetupError):
                    return False
                self._launcher.enforced["gateway"] = "nftables"
                self._sockets.update(self._diversion.listeners)
                if self._waiter:  # A connection is about to follow the lookup.
                    self._serve_gateway(self._started(), self._diversion.queue)
                else:
                    self._at_first_use(self._diversion.queue, self._serve_gateway)
            return self._diversion is not None

    def _serve_gateway(self, proxy: "Proxy", queue: socket.socket) -> None:
        assert self._diversion is not None
        proxy.serve_gateway(self._diversion, self._meaning)
        self._sockets -= {queue, *self._diversion.listeners}

    def _meaning(self, address: str, port: int) -> Destination | None:
        """Where a connection to this address of the jail's goes. None is the jail itself."""
        wanted = Destination(self._names.host_at(normalise(address)), port)
        if not (wanted.is_loopback or address in addresses.OWN):
            return wanted
        named = self._host_loopback.destination(address, port)
        if named is None or port in self._published:
            return None
        return None if listeners.addresses(self._own_listeners, port) else named

    def _listen_for_hosts_loopback(self) -> None:
        """Without a gateway, each named port is taken, as with --allow-port."""
        for port in self._host_loopback.ports - {ANY_PORT, *self._own_ports, *self._published}:
            if destination := self._host_loopback.destination("127.0.0.1", port):
                self._sockets.add(listener := self._socket_inside(socket.AF_INET))
                listener.bind(("127.0.0.1", port))
                listener.listen(1024)
                self._at_first_use(listener, functools.partial(_serve_as, destination))

    def _publish(self, outside: int, port: int, *, is_recorded: bool = False) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", outside))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise SetupError(
                f"cannot publish port {outside}: {cause}; 0:PORT picks a free one"
            ) from None
        if is_recorded:
            with contextlib.ExitStack() as unless_recorded:
                address = Destination(*unless_recorded.enter_context(listener).getsockname())
                self._decisions.record("publish", f"{address} to the jail's port {port}", "opened")
                unless_recorded.pop_all()
        self._published[port] = listener.getsockname()[1]
        self._at_first_use(listener, lambda proxy, sock: proxy.forward_in(sock, port))

    def _publish_later(self, outside: int, port: int) -> None:
        if port in self._own_ports:
            raise SetupError(f"port {port} of the jail leads out of it, so it cannot be published")
        if (known := self._published.get(port)) is None:
            self._publish(outside, port, is_recorded=True)
        elif outside not in (0, known):
            raise SetupError(f"port {port} is published already, at {known}")

    def mark(self) -> int:
        return self._decisions.mark()

    def review(self, finished: Finished, mark: int) -> None:
        self._decisions.review(finished, mark)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._waiter:
            self._waiter.close()
        else:
            self._close_sockets()
        if self._proxy:
            self._proxy.close()

    def _close_sockets(self) -> None:
        while self._sockets:
            self._sockets.pop().close()


def _forward_out(port: int, proxy: "Proxy", listener: socket.socket) -> None:
    proxy.forward_out(listener, port)


def _serve_as(destination: Destination, proxy: "Proxy", listener: socket.socket) -> None:
    proxy.serve_as(listener, destination)
