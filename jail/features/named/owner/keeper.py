"""The list of a jail's commands, with the output and status of those that are detached.

It lives where the owner does: for a jail without a name, in the calling process.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence

from jail.client.driver import drive
from jail.client.link import Link
from jail.errors import ProfileError, host_failures
from jail.features.named import messages
from jail.features.named.owner.detached import Detached
from jail.features.named.owner.feed import Feed
from jail.features.named.owner.output import Outputs
from jail.linux.descriptors import close_all
from jail.owner.command import OwnedCommand
from jail.policy import calls
from jail.protocol.client import Done, Run, Value
from jail.protocol.message import Message, decode, encode

MOST_ENDED = 256
_TIME_TO_RECORD, _TIME_TO_FEED = 10.0, 2.0


class Keeper(Link):
    """It answers the requests about commands, and passes any other on to `owner`.

    Its threads hold no reference to `owner`, so a jail that its caller drops still ends.
    """

    def __init__(self, owner: Link, running: Callable[[], list[OwnedCommand]]) -> None:
        self._owner, self._running = owner, running
        self._lock, self._outputs = threading.RLock(), Outputs()
        self._detached: dict[str, Detached] = {}
        self._feeds = weakref.WeakSet[Feed]()  # Each goes with its thread.

    def request(self, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        match request:
            case messages.Detach():
                run = decode(request.run)
                assert isinstance(run, Run)
                return self._detach(calls.from_client(run)), []
            case messages.Attach():
                return Done(), self._attach(request)
            case messages.ListCommands():
                return Value(list(map(encode, self._list()))), []
        return self._owner.request(request, fds)

    def _detach(self, run: Run) -> messages.Listed:
        run = run.replace(announce=True, terminal=None, timeout=run.timeout or "none")
        with host_failures("start the command"), contextlib.ExitStack() as undo:
            readers: list[int] = []
            undo.callback(close_all, readers)
            command = undo.enter_context(self._start(run, readers))
            drive(command, until_started=True)
            command.raise_if_misplaced()
            detached = Detached(command, readers, self._outputs, self._lock)
            with self._lock:
                detached.begin()
                undo.pop_all()
                self._detached[detached.id] = detached
                self._forget_oldest()
        if not command.started:
            detached.is_recorded.wait(_TIME_TO_RECORD)
        with self._lock:
            return detached.listed()

    def _start(self, run: Run, readers: list[int]) -> OwnedCommand:
        writers: list[int] = []
        try:
            for _ in ("stdout", "stderr"):
                reader, writer = os.pipe()
                readers.append(reader)
                writers.append(writer)
                os.set_blocking(reader, False)
            command = self._owner.start(run, writers)
        finally:
            close_all(writers)
        assert isinstance(command, OwnedCommand)
        return command

    def _forget_oldest(self) -> None:
        ended = [each for each in self._detached.values() if each.outcome is not None]
        for each in sorted(ended, key=lambda each: each.ended_at)[:-MOST_ENDED]:
            self._outputs.forget(self._detached.pop(each.id).output)

    def _attach(self, asked: messages.Attach) -> list[int]:
        with self._lock, host_failures("attach to the command"):
            if detached := self._detached.get(asked.id):
                feed = Feed(detached, asked, self._owner.max_output)
                ends = feed.begin()
                self._feeds.add(feed)
                return ends
        if any(command.id == asked.id for command in self._running()):
            raise ProfileError(
                f"the command {asked.id} is not detached, so only its own client has its output"
            )
        raise ProfileError(
            f"the jail has no detached command {asked.id!r:.100}; "
            f"of those that have ended it keeps the last {MOST_ENDED}"
        )

    def _list(self) -> list[messages.Listed]:
        rows = {c.id: messages.Listed(c.id, c.argv, c.started_at) for c in self._running()}
        with self._lock:
            self._forget_oldest()
            rows |= {each.id: each.listed() for each in self._detached.values()}
        return sorted(rows.values(), key=lambda row: row.started)

    def tell_attached(self, message: Message) -> None:
        with self._lock:
            for feed in self._feeds:
                feed.channel.offer(message)

    def finish(self) -> None:
        """Call when the jail has ended. On return each detached command has its result record."""
        with self._lock:
            threads = [each.thread for each in self._detached.values()]
        _join(threads, _TIME_TO_RECORD)

    def finish_feeds(self) -> None:
        """Call after `finish`, if this process is about to end."""
        with self._lock:
            feeds = list(self._feeds)
        for feed in feeds:
            feed.hurry()
        _join((feed.thread for feed in feeds), _TIME_TO_FEED)


def _join(threads: Iterable[threading.Thread], patience: float) -> None:
    deadline = time.monotonic() + patience
    for thread in threads:
        if thread is not threading.current_thread():  # An `on_alert` may close the jail.
            thread.join(max(0, deadline - time.monotonic()))
