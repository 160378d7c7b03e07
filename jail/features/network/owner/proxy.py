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

from jail.errors import JailError
from jail.features.network.owner import capacity, relay, streams
from jail.features.network.owner.client_connection import ClientConnection, ProxyConfig
from jail.features.network.owner.connector import Refused, dial
from jail.features.network.owner.diversion import Diversion
from jail.features.network.owner.gateway import Gateway, Work
from jail.features.network.owner.streams import Activity, Stream
from jail.policy.hosts import Destination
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


async def _until_idle(work: Work) -> None:
    async def idle() -> None:
        while (left := activity.at + IDLE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(left)

    async def busy() -> None:
        await work(activity)

    activity = Activity()
    with contextlib.suppress(OSError, ValueError, h11.ProtocolError, JailError):
        await streams.together(busy(), idle(), until=asyncio.FIRST_COMPLETED)


class Proxy:
    """`inside` makes a socket of the jail's network namespace. It owns what sockets it is given."""

    def __init__(self, config: ProxyConfig, inside: Callable[[int], socket.socket]) -> None:
        self._config, self._callbacks, self._inside = config, config.callbacks, inside
        self._tasks: set[asyncio.Task[None]] = set()
        self._capacity, self._next_report = capacity.Capacity(MAX_CONNECTIONS), 0.0
        self._sockets: list[socket.socket] = []
        self._gateway: Gateway | None = None
        with _start_lock:
            self._loop = _loop_of(os.getpid())

    def serve(self, listener: socket.socket, handler: Handler) -> None:
        self._sockets.append(listener)
        listener.setblocking(False)
        self._loop.call_soon_threadsafe(self._start_task, self._accept, listener, handler)

    def serve_as_proxy(self, listener: socket.socket) -> None:
        self.serve(listener, self._serve_proxy_client)

    def serve_as(self, listener: socket.socket, destination: Destination) -> None:
        self.serve(listener, functools.partial(self._serve_as, destination))

    def forward_out(self, listener: socket.socket, port: int) -> None:
        self.serve(listener, functools.partial(self._forward, "network", None, port))

    def forward_in(self, listener: socket.socket, port: int) -> None:
        self.serve(listener, functools.partial(self._forward, "publish", self._inside, port))

    def serve_gateway(
        self, diversion: Diversion, meaning: Callable[[str, int], Destination | None]
    ) -> None:
        def start() -> None:
            self._gateway = Gateway(diversion, self._config, meaning, start_connection)

        def start_connection(work: Work) -> None:
            self._start_task(self._within_caps, work)

        self._sockets += (diversion.queue, *diversion.listeners)
        self._loop.call_soon_threadsafe(start)

    async def _within_caps(self, work: Work) -> None:
        while denial := self._capacity.cap_reached():
            await self._wait_at_cap(denial)
        self._capacity.opened()
        try:
            await _until_idle(work)
        finally:
            self._capacity.closed()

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
        await _until_idle(lambda activity: handler(Stream(sock, activity)))

    async def _serve_as(self, destination: Destination, client: Stream) -> None:
        try:
            async with relay.reset_on_error(client):
                route = await self._config.connector.open_for_gateway(destination, client.activity)
        except Refused as refusal:
            await self._callbacks.refuse(refusal.denial)
            client.reset_on_close()
            return
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(route.stream.sock)
            await ClientConnection(self._config, client, cleanup).run_to(destination, route)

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
            if self._gateway:
                self._gateway.stop()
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
