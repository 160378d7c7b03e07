"""A jail's listeners, served from one event loop that all of a caller's jails share."""

import asyncio
import contextlib
import errno
import functools
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable

import h11

from jail.errors import JailError, SetupError
from jail.features.network.owner import capacity, credentials, relay, streams
from jail.features.network.owner.callbacks import Callbacks
from jail.features.network.owner.client_connection import ClientConnection, ProxyConfig
from jail.features.network.owner.connector import Connector, dial
from jail.features.network.owner.streams import Activity, Stream
from jail.features.network.owner.trust import Trust
from jail.features.network.owner.upstream import Upstreams
from jail.features.network.plan.logins import Login
from jail.policy.hosts import Destination, Rules
from jail.policy.profile import Profile
from jail.result import Denial

MAX_CONNECTIONS = 128
IDLE_SECONDS = 900.0
_RETRY_SECONDS, _REPORT_SECONDS = 0.02, 1.0
_LOOPBACK = ["127.0.0.1", "::1"]
_start_lock = threading.Lock()

Handler = Callable[[Stream], Awaitable[None]]


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="jail-proxy", daemon=True).start()
    return loop


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise SetupError(
            f"cannot publish port {port}: {os.strerror(error.errno or 0)}; 0:PORT picks a free one"
        ) from None


class Proxy:
    """Make it before the jail: whatever can fail, such as a missing credential, fails here."""

    def __init__(
        self,
        profile: Profile,
        callbacks: Callbacks,
        *,
        bundle: str,
        direct: bool,
        inside: Callable[[int], socket.socket],
        own_port: int | None,
        logins: tuple[Login, ...] = (),
    ) -> None:
        self._profile, self._inside, self._own_port = profile, inside, own_port
        self._callbacks = callbacks
        self._tasks: set[asyncio.Task[None]] = set()
        self._capacity, self._next_report = capacity.Capacity(MAX_CONNECTIONS), 0.0
        self.authority = ""  # The certificate that the jail must trust, if the proxy signs any.
        server_context, trust = None, Trust(bundle)
        secrets = [credentials.load(credential) for credential in profile.credentials]
        secrets += map(credentials.of_login, logins)
        if secrets:
            from jail.features.network.owner.authority import Authority  # It is slow to load.

            authority = Authority()
            self.authority, server_context = authority.certificate, authority.context_for
            trust.load()
        rules = Rules(profile.reachable, profile.deny_hosts)
        upstreams = None if direct or own_port is None else Upstreams()
        connector = Connector(rules, upstreams, callbacks, inside, own_port)
        self._config = ProxyConfig(connector, secrets, server_context, trust, callbacks)
        with _start_lock:
            self._loop = _loop_of(os.getpid())
        self._published = [(own, _listen(host)) for host, own in profile.published_ports]
        self._sockets = [listener for _, listener in self._published]  # For `close`, until `start`.
        # The host's port for each of the jail's.
        self.published = {own: listener.getsockname()[1] for own, listener in self._published}

    def start(self, listeners: list[int], agent: Handler | None = None) -> None:
        """Takes over the jail's listeners: each allowed port's, the proxy's, then the agent's."""
        self._sockets = [socket.socket(fileno=fd) for fd in listeners]
        handlers: list[Handler] = [
            functools.partial(self._forward, "network", None, p) for p in self._profile.ports
        ]
        if self._own_port is not None:
            handlers.append(self._serve_proxy_client)
        if agent:
            handlers.append(agent)
        for port, listener in self._published:
            self._sockets.append(listener)
            handlers.append(functools.partial(self._forward, "publish", self._inside, port))
        for listener, handler in zip(self._sockets, handlers, strict=True):
            listener.setblocking(False)
            self._loop.call_soon_threadsafe(self._start_task, self._accept, listener, handler)

    def _start_task(
        self, work: Callable[..., Awaitable[None]], *arguments: object
    ) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work(*arguments))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _accept(self, listener: socket.socket, handler: Handler) -> None:
        waiting = Stream(listener, Activity())
        while True:
            await waiting.ready()
            if denial := self._capacity.cap_reached():
                await self._wait_at_cap(denial)
                continue
            try:
                sock, _ = listener.accept()
            except OSError as error:
                if error.errno == errno.EMFILE:
                    denial = capacity.out_of_descriptors("the caller has no descriptor left")
                    await self._wait_at_cap(denial)
                else:
                    await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._capacity.opened()
                task = self._start_task(self._serve, sock, handler)
                task.add_done_callback(functools.partial(self._finished, sock))

    async def _wait_at_cap(self, denial: Denial) -> None:
        """Clients wait in the kernel's queue. The report repeats, for commands that start later."""
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            await self._callbacks.refuse(denial)
        await asyncio.sleep(_RETRY_SECONDS)

    def _finished(self, sock: socket.socket, _: object) -> None:
        self._capacity.closed()
        sock.close()

    async def _serve(self, sock: socket.socket, handler: Handler) -> None:
        async def until_idle() -> None:
            while (left := activity.at + IDLE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)

        async def work() -> None:
            await handler(Stream(sock, activity))

        activity = Activity()
        with contextlib.suppress(OSError, ValueError, h11.ProtocolError, JailError):
            await streams.together(work(), until_idle(), until=asyncio.FIRST_COMPLETED)

    async def _serve_proxy_client(self, client: Stream) -> None:
        with contextlib.ExitStack() as cleanup:
            await ClientConnection(self._config, client, cleanup).run()

    async def _forward(
        self, action: str, make: Callable[[int], socket.socket] | None, port: int, client: Stream
    ) -> None:
        """Join `client` to a loopback port: the host's, or the jail's if `make` is given."""
        async with relay.reset_on_error(client):  # A failure must not look like an empty answer.
            await self._callbacks.record(action, Destination("127.0.0.1", port), "allowed")
            far = await dial(_LOOPBACK, port, client.activity, make)
        with far.sock:
            await relay.join(client, far)

    def close(self) -> None:
        async def stop() -> None:
            while self._tasks:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)
            for sock in self._sockets:
                sock.close()
            await self._callbacks.close()

        stopped = asyncio.run_coroutine_threadsafe(stop(), self._loop)
        # A finalizer on the loop, or an `on_alert` that closes its jail, would wait for itself.
        on_loop = threading.current_thread().name == "jail-proxy"
        if not (on_loop or self._callbacks.is_writing_in_this_thread()):
            with contextlib.suppress(TimeoutError):
                stopped.result(5)
