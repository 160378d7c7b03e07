"""Passing a detached command's output and status to one client, as fast as that client reads.

The streams are sockets: unlike a pipe, one can be ended while a forked worker holds a copy.
"""

import collections
import contextlib
import os
import select
import socket
import threading

from jail.capture import Capture
from jail.features.named import messages
from jail.features.named.client.remote import failed
from jail.features.named.owner.detached import Detached, start_thread
from jail.protocol.channel import Channel
from jail.protocol.client import Report, Signal, SyscallRefused
from jail.protocol.message import Message

_LAST_PATIENCE = 200  # Milliseconds that an ending owner waits for a client to read on.


class _Sink:
    """A socket for the streams with these numbers, and how far each has been sent."""

    def __init__(self, near: socket.socket, numbers: tuple[int, ...]) -> None:
        self.socket, self.numbers, self.offsets = near, numbers, [0, 0]

    def close(self) -> None:
        with self.socket, contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Feed:
    """The channel and each socket last until all is sent, or until the client closes that one."""

    def __init__(self, command: Detached, asked: messages.Attach, max_output: int | None) -> None:
        self._command, self._asked, self._max_output = command, asked, max_output
        self._until = None if asked.follow else command.output.totals
        self._sinks: dict[int, _Sink] = {}
        self._outbox = collections.deque[Message]()
        self._refusals_told = 0
        self._has_skipped = self._has_told_end = self._is_hurried = False
        self.thread = threading.Thread(target=self._serve, name="jail-feed", daemon=True)

    def begin(self) -> list[int]:
        """Returns the client's ends: the channel, then the sockets. Call with the lock."""
        with contextlib.ExitStack() as undo:
            self.channel, far = map(undo.enter_context, Channel.pair())
            theirs = [far.socket]
            for numbers in [(0, 1)] if self._asked.merged else [(0,), (1,)]:
                near, other = map(undo.enter_context, socket.socketpair())
                near.setblocking(False)
                other.setblocking(True)  # Whatever socket.setdefaulttimeout says.
                self._sinks[near.fileno()] = _Sink(near, numbers)
                theirs.append(other)
            self._wake = os.eventfd(0)
            undo.callback(os.close, self._wake)
            start_thread(self.thread)
            self._command.watchers.add(self._wake)
            undo.pop_all()
        return [end.detach() for end in theirs]

    def hurry(self) -> None:
        """The owner's process is about to end, so wait for no client that has stopped reading."""
        self._is_hurried = True
        self._command.wake_watchers()

    def _serve(self) -> None:
        try:
            while self._step():
                pass
        finally:
            with self._command.lock:
                self._command.watchers.remove(self._wake)
                os.close(self._wake)
                self.channel.close()
            for sink in self._sinks.values():
                sink.close()

    def _step(self) -> bool:
        """Returns whether to go on."""
        poll = select.poll()
        poll.register(self._wake, select.POLLIN)
        with self._command.lock:
            for fd, sink in list(self._sinks.items()):
                if self._next_piece(sink):
                    poll.register(fd, select.POLLOUT)
                elif self._asked.follow and self._command.may_write:
                    poll.register(fd, 0)  # Only for the client's hangup.
                else:
                    self._sinks.pop(fd).close()
            if is_heard := self.channel.fileno() >= 0:
                self._gather_news()
                sending = select.POLLOUT if self._outbox else 0
                poll.register(self.channel, select.POLLIN | sending)
        owes_end = self._asked.follow and not self._has_told_end
        if not (self._sinks or (is_heard and (self._outbox or owes_end))):
            return False
        ready = poll.poll(_LAST_PATIENCE if self._is_hurried else None)
        return bool(ready) and all(self._handle(fd, events) for fd, events in ready)

    def _handle(self, fd: int, events: int) -> bool:
        if fd == self._wake:
            os.eventfd_read(fd)
        elif fd in self._sinks:
            if events != select.POLLOUT or not self._pour(self._sinks[fd]):
                self._sinks.pop(fd).close()
        elif events == select.POLLOUT:
            self._tell(self._outbox.popleft())
        else:
            return self._take_request()
        return True

    def _next_piece(self, sink: _Sink) -> tuple[int, bytes] | None:
        """A stream's number and its next bytes. Moves past what is no longer kept."""
        output = self._command.output
        while True:
            ends = output.next_turn(sink.offsets) if self._asked.merged else output.totals
            if self._until:
                ends = min(ends[0], self._until[0]), min(ends[1], self._until[1])
            number = next((n for n in sink.numbers if sink.offsets[n] < ends[n]), None)
            if number is None:
                return None
            start, piece = output.streams[number].read(sink.offsets[number], ends[number])
            if start > sink.offsets[number] and not self._has_skipped:
                self._has_skipped = True
                self.channel.offer(messages.OutputSkipped())
            sink.offsets[number] = start
            if piece:
                return number, piece

    def _pour(self, sink: _Sink) -> bool:
        """Returns False if the client has closed its end."""
        with self._command.lock:
            found = self._next_piece(sink)
        try:
            if found:
                sink.offsets[found[0]] += sink.socket.send(found[1], socket.MSG_NOSIGNAL)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return True

    def _gather_news(self) -> None:
        if self._has_told_end or not self._asked.follow:
            return
        for denial in self._command.refused[self._refusals_told :]:
            self._outbox.append(SyscallRefused(denial[1], 0, denial))
            self._refusals_told += 1
        if (outcome := self._command.outcome) is not None:
            self._has_told_end = True
            if isinstance(outcome, Report):
                self._outbox += self._kept(), outcome
            else:
                self._outbox.append(failed(outcome))

    def _kept(self) -> messages.KeptOutput:
        values, truncated = [], False
        for stream in self._command.output.streams:
            capture = Capture(self._max_output)
            capture.add(stream.value())
            values.append(capture.value())
            truncated |= len(values[-1]) < stream.total
        return messages.KeptOutput(values[0], values[1], truncated)

    def _tell(self, message: Message) -> None:
        try:
            self.channel.send(message, flags=socket.MSG_DONTWAIT)
        except BlockingIOError:  # Alerts have filled the channel meanwhile.
            self._outbox.appendleft(message)
        except OSError:  # The client has gone, or a long message got no descriptor.
            return

    def _take_request(self) -> bool:
        request, _ = self.channel.receive()
        if isinstance(request, Signal):
            self._command.send_signal(request.number)
        elif request is None:  # The client may still be reading the streams.
            with self._command.lock:
                self.channel.close()
        return not isinstance(request, messages.Leave)
