"""The proxy's calls to its jail's owner: the audit log, alerts and `ask`.

Any of them can block or raise, and all jails share the event loop. So each call runs in a thread,
where only the connection that caused it waits, and what it raises is logged there.
"""

import asyncio
import logging
import threading
from collections.abc import Callable

from jail.errors import NobodyToAsk
from jail.features.network.owner.workers import Workers
from jail.policy.hosts import Destination
from jail.policy.options import Approval
from jail.result import Denial
from jail.text import printable
from jail.threads import in_thread

_log = logging.getLogger("jail")


class Callbacks:
    def __init__(
        self,
        ask: Callable[[str, int], Approval] | None,
        refuse: Callable[[Denial], None],
        record: Callable[[str, Destination | str, str], None],
        remembered: Callable[[Destination], Approval],
    ) -> None:
        self._remembered = remembered
        self._ask, self._refuse, self._record = ask, refuse, record
        self.can_ask = ask is not None
        self._workers = Workers()
        self._writes: set[asyncio.Future[bool]] = set()
        self._writing_threads: set[int] = set()

    async def ask(self, destination: Destination) -> Approval | None:
        """A callback that fails has said no. None means that nobody was there to ask."""

        def work() -> Approval | None:
            try:
                return self._ask is not None and self._ask(*destination)
            except NobodyToAsk:
                return None
            except BaseException as error:  # SystemExit would end the loop.
                _log.warning("jail: the ask callback failed: %s", printable(repr(error)))
                return False

        return await in_thread(work)

    async def remembered(self, destination: Destination) -> Approval:
        """What a person has allowed there for good."""
        return await in_thread(lambda: self._remembered(destination))

    async def refuse(self, denial: Denial) -> None:
        await self._write(lambda: self._refuse(denial), f"could not report {denial}")

    async def record(self, action: str, destination: Destination | str, detail: str) -> None:
        """Raises OSError if there is no record, so that the traffic does not pass."""
        failure = f"traffic to {destination} was not passed on"
        if not await self._write(lambda: self._record(action, destination, detail), failure):
            raise ConnectionAbortedError("the audit log cannot be written, so nothing is passed on")

    async def _write(self, write: Callable[[], None], failure: str) -> bool:
        def work() -> bool:
            self._writing_threads.add(threading.get_ident())
            try:
                write()
            except BaseException as error:
                _log.warning("jail: %s", printable(f"{failure}: {error}"))
                return False
            finally:
                self._writing_threads.discard(threading.get_ident())
            return True

        written = self._workers.start(work)
        self._writes.add(written)
        written.add_done_callback(self._writes.discard)
        return await asyncio.shield(written)  # It outlives a cancelled connection, for `close`.

    async def close(self) -> None:
        """Wait for the records that are still being written."""
        self._workers.close()
        if self._writes:
            await asyncio.wait(self._writes)

    def is_writing_in_this_thread(self) -> bool:
        return threading.get_ident() in self._writing_threads
