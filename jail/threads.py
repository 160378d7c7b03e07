"""Awaiting a blocking call."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_thread(work: Callable[[], T], undo: Callable[[T], None] | None = None) -> T:
    """`undo` gets the result if it arrives after the wait was cancelled.

    Not the loop's executor: its few workers would queue many jails behind each other, and one
    stuck lookup or question would keep the caller from exiting.
    """
    context = contextvars.copy_context()  # It holds the caller's current span.
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def perform() -> None:
        try:
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=perform, name="jail-worker", daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if undo:
            future.add_done_callback(lambda done: done.exception() or undo(done.result()))
        raise
