"""Awaiting a blocking call, and calling back from its thread to the event loop."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from jail.client.driver import Cancellation

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    """Not the loop's executor: its few workers would queue many jails behind each other, and one
    stuck lookup or question would keep the caller from exiting."""
    context = contextvars.copy_context()  # It holds the caller's current span.
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # So that no waiter can cancel it.

    def perform() -> None:
        try:
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=perform, name="jail-worker", daemon=True).start()
    return future


async def in_thread(work: Callable[[], T], undo: Callable[[T], None] | None = None) -> T:
    """`undo` gets the result if it arrives after the wait was cancelled."""
    future = start(work)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if undo:
            future.add_done_callback(lambda done: done.exception() or undo(done.result()))
        raise


def on_loop(callback: Any, loop: asyncio.AbstractEventLoop, cancel: Cancellation) -> Any:
    """`callback`, plain or async, for another thread to call. After `cancel` it returns None.

    The thread waits for each call, so a flood of output queues nothing on the loop.
    """

    async def call(argument: object) -> object:
        answer = callback(argument)
        return await answer if inspect.isawaitable(answer) else answer

    def call_and_wait(argument: object) -> object:
        if cancel.cancelled:
            return None
        future = asyncio.run_coroutine_threadsafe(call(argument), loop)
        while not concurrent.futures.wait([future], 0.05).done:
            if cancel.cancelled:
                future.cancel()
                return None
        return future.result()

    return call_and_wait if callable(callback) else callback
