"""Threads for one jail's frequent blocking calls. Starting one costs more than such a call."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue

_MOST_IDLE = 4

_Inbox = SimpleQueue[Callable[[], None] | None]  # None ends the thread.


def _serve(inbox: _Inbox) -> None:
    while job := inbox.get():
        job()
        del job  # An idle thread must not keep its jail from being collected.


class Workers:
    """Use it only on the event loop. A call never queues behind another, which could be stuck.

    Not a ThreadPoolExecutor: Python waits for its threads at exit, the stuck ones too.
    """

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._is_closed = False

    def start(self, work: Callable[[], bool]) -> asyncio.Future[bool]:
        """`work` must not raise, and the future must not be cancelled."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bool] = loop.create_future()
        inbox = self._idle.pop() if self._idle else _new_thread()

        def finish(result: bool) -> None:
            future.set_result(result)
            if self._is_closed or len(self._idle) == _MOST_IDLE:
                inbox.put(None)
            else:
                self._idle.append(inbox)

        def job() -> None:
            loop.call_soon_threadsafe(finish, work())

        inbox.put(job)
        return future

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().put(None)


def _new_thread() -> _Inbox:
    inbox: _Inbox = SimpleQueue()
    threading.Thread(target=_serve, args=[inbox], name="jail-worker", daemon=True).start()
    return inbox
