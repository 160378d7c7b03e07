"""The clients of a named jail. One loop takes their requests, and a thread serves each."""

import contextlib
import functools
import os
import select
import signal
import socket
import threading
import time
import weakref
from typing import Literal

from jail import interrupts
from jail.client.driver import Cancellation, Pump, drive
from jail.client.link import Command, Link
from jail.errors import NobodyToAsk, ProfileError, SetupError
from jail.features.audit.storage import alerts
from jail.features.named import grants
from jail.features.named.client.remote import failed
from jail.features.named.messages import CompareGrants
from jail.features.named.owner import admission
from jail.features.named.owner.keeper import Keeper
from jail.linux.descriptors import close_all
from jail.linux.loop import Loop
from jail.owner.part import Log
from jail.policy import calls
from jail.policy.options import Approval
from jail.protocol import client as messages
from jail.protocol.channel import Channel, reply
from jail.protocol.client import Run
from jail.protocol.message import Message

_MOST_STRANGERS = 512  # Connections that have not said hello yet.
_TIME_TO_FINISH = 2.0


class _Running(Pump):
    """A client's command. While it runs, the client can send it signals, or go away."""

    def __init__(self, client: Channel, channel: Channel, command: Command) -> None:
        super().__init__()
        self.client, self.channel, self._command = client, channel, command
        self.waiting[channel.fileno()] = select.POLLIN

    def on_ready(self, fd: int) -> None:
        message, _ = self.channel.receive()
        if isinstance(message, messages.Signal):
            self._command.send_signal(message.number)
        else:
            del self.waiting[fd]
            self.abandon()

    def abandon(self) -> None:
        self._command.send_signal(signal.SIGKILL)


class Clients:
    _jail: Link
    _log: Log
    _grants: grants.Summary
    _keeper: Keeper | None = None

    def __init__(self) -> None:
        self._loop = Loop()
        self._strangers: list[Channel] = []
        self._admitted: set[Channel] = set()
        self._threads = weakref.WeakSet[threading.Thread]()  # Each goes once it has ended.
        self._running: set[_Running] = set()
        # Oldest first, and from before each command starts, so that it misses no alert or question.
        self._runs: dict[Channel, Run] = {}
        self._active_at = time.monotonic()
        self._stream_devices = {_pipe_device()}

    def take_charge(self, jail: Link, keeper: Keeper, summary: grants.Summary) -> None:
        self._jail, self._keeper, self._grants = jail, keeper, summary

    def serve(
        self,
        log: Log,
        init: int,
        listener: socket.socket,
        stop: Cancellation,
        idle: float | None,
    ) -> Literal["stopped", "idle", "died"]:
        self._log, self._active_at = log, time.monotonic()
        self._loop.watch(listener.fileno(), lambda: self._accept(listener))
        self._loop.watch(stop.fileno(), lambda: None)
        self._loop.watch(init, lambda: None)
        self._loop.watch(signals := interrupts.wakeup_descriptor(), lambda: os.read(signals, 4096))
        while not stop.cancelled:
            if not self._jail.alive:
                return "died"
            left = None if idle is None else self._idle_left(idle)
            if left is not None and left <= 0:
                return "idle"
            self._loop.step(left)
        return "stopped"

    def _idle_left(self, idle: float) -> float:
        """A server that was left running does not count as use, or no jail would ever be idle."""
        if self._runs:
            return idle
        return self._active_at + idle - time.monotonic()

    def finish(self) -> None:
        """Call when the jail has ended."""
        for client in self._admitted:  # Or one would wait for an answer, and we for its `Finish`.
            client.close()
        deadline = time.monotonic() + _TIME_TO_FINISH
        for thread in list(self._threads):
            thread.join(max(0, deadline - time.monotonic()))
        if self._keeper:
            self._keeper.finish()
            self._keeper.finish_feeds()

    def alert(self, text: str) -> None:
        if "JOURNAL_STREAM" not in os.environ or os.isatty(2):  # Else the journal has it already.
            alerts.to_logger(text)
        for channel in list(self._runs):
            channel.offer(messages.Alert(text))
        if self._keeper:
            self._keeper.tell_attached(messages.Alert(text))

    def ask(self, host: str, port: int) -> Approval:
        return self._put(messages.Question(host, port))

    def confirm(self, question: str) -> Approval:
        try:
            return self._put(messages.Confirmation(question))
        except NobodyToAsk:
            return False

    def has_person(self) -> bool:
        return any(run.can_ask for run in self._runs.copy().values())

    def _put(self, question: Message) -> Approval:
        """Put a question to the newest client that has a person at it."""
        for channel, run in reversed(self._runs.copy().items()):
            if run.can_ask:
                with contextlib.suppress(OSError), channel.ask(question) as asked:
                    answer, _ = asked.receive()
                    if isinstance(answer, messages.Answer):
                        approval: Approval = answer.approval
                        return approval
        raise NobodyToAsk

    def _accept(self, listener: socket.socket) -> None:
        try:
            client = Channel(listener.accept()[0])
        except OSError:  # It has gone already, or we are out of descriptors for now.
            time.sleep(0.01)
            return
        self._strangers.append(client)
        self._loop.watch(client.fileno(), functools.partial(self._take, client))
        with contextlib.suppress(OSError):
            admission.greet(client)
        if len(self._strangers) > _MOST_STRANGERS:
            self._drop(self._strangers[0])

    def _take(self, client: Channel) -> None:
        try:
            if client in self._admitted:
                self._take_request(client)
            elif admission.admit(client):
                self._strangers.remove(client)
                self._admitted.add(client)
            else:
                who = "pid {} of uid {}".format(*admission.peer(client))
                rule = "only the same user can use a named jail, and never from inside a jail"
                self._log.write("client", "high", "refused", who, rule=rule)
                self._drop(client)
        except (OSError, SetupError):
            self._drop(client)

    def _drop(self, client: Channel) -> None:
        self._loop.forget(client.fileno())
        client.close()
        self._admitted.discard(client)
        if client in self._strangers:
            self._strangers.remove(client)
        for each in list(self._running):
            if each.client is client:
                each.abandon()

    def _take_request(self, client: Channel) -> None:
        request, fds = client.receive(on_mismatch=_tell_mismatch)
        if request is None or not fds:
            self._drop(client)
            return
        self._active_at = time.monotonic()
        channel, streams = Channel.adopt(fds[0]), fds[1:]
        arguments = (client, request, channel, streams)
        thread = threading.Thread(target=self._answer, args=arguments, daemon=True)
        try:
            thread.start()
            self._threads.add(thread)
        except RuntimeError as error:  # Only this request fails; the jail has other clients.
            close_all(streams)
            with channel:
                channel.offer(failed(SetupError(f"the jail's owner is too busy: {error}")))

    def _answer(self, client: Channel, request: Message, channel: Channel, fds: list[int]) -> None:
        with channel:
            try:
                self._check_streams(fds)
                if isinstance(request, Run):
                    self._runs[channel] = run = calls.from_client(request)
                    self._run(client, channel, run, fds)
                    return
                answer, given = self._request(request, fds)
                if isinstance(request, messages.NewTerminal):
                    self._stream_devices.update(os.fstat(fd).st_dev for fd in given)
                channel.offer(answer, given)
                close_all(given)
            except Exception as error:
                _deliver(channel, failed(error))
            finally:
                self._runs.pop(channel, None)
                close_all(fds)

    def _request(self, request: Message, fds: list[int]) -> tuple[Message, list[int]]:
        if isinstance(request, CompareGrants):
            wanted = grants.Summary(*request.summary)
            return messages.Value(grants.differences(self._grants, wanted)), []
        assert self._keeper is not None
        return self._keeper.request(request, fds)

    def _check_streams(self, fds: list[int]) -> None:
        """A directory, file or socket of the host's would be a grant."""
        if len(fds) > 3 or any(os.fstat(fd).st_dev not in self._stream_devices for fd in fds):
            raise ProfileError("a command's streams must be pipes, or a terminal of the jail's")

    def _run(self, client: Channel, channel: Channel, run: Run, stdio: list[int]) -> None:
        with self._jail.start(run, stdio) as command:
            while stdio:  # Our copies would keep the client from seeing their end.
                os.close(stdio.pop())
            command.on_event = channel.offer
            running = _Running(client, channel, command)
            self._running.add(running)
            try:
                if client not in self._admitted:
                    running.abandon()
                drive(command, running)
                _deliver(channel, messages.Ended())
                output = _output_from(channel)
                _deliver(channel, command.finish(output.stdout, output.stderr))
            finally:
                self._active_at = time.monotonic()
                self._running.remove(running)


def _deliver(channel: Channel, message: Message) -> None:
    """Unread alerts may have filled the channel. This waits, since the client waits for it."""
    with contextlib.suppress(OSError):
        channel.send(message)


def _output_from(channel: Channel) -> messages.Finish:
    while message := channel.receive()[0]:
        if isinstance(message, messages.Finish):
            return message
    return messages.Finish(b"", b"")


def _tell_mismatch(error: Exception, fds: list[int]) -> None:
    reply(os.dup(fds[0]), failed(error))


def _pipe_device() -> int:
    """The device of every anonymous pipe. A named FIFO has that of its filesystem."""
    ends = os.pipe()
    try:
        return os.fstat(ends[0]).st_dev
    finally:
        close_all(ends)
