"""One thread and one inotify instance for all of a process's jails, as a user has only 128."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from jail.linux import inotify
from jail.linux.descriptors import milliseconds, poller

_NAMES = (
    inotify.CREATE | inotify.MOVED_TO | inotify.ONLYDIR | inotify.DONT_FOLLOW | inotify.MASK_ADD
)
_ALL = _NAMES | inotify.DELETE | inotify.MOVED_FROM | inotify.MODIFY | inotify.ATTRIB
_SETTLING = 0.15  # Seconds after an event, since git writes several files in a row.
_FIRST_LOOK = 0.25  # A jail that ends sooner never pays for watches.
_REST = 20  # Between looks, in multiples of the time that one takes, up to `_LONGEST_REST`.
_TIME_TO_END = 0.05
_LONGEST_REST = 0.6


class Watch:
    """One jail's directories. The thread calls `look`, which says whether to come again."""

    def __init__(self, look: Callable[[], bool]) -> None:
        self.look = look
        self.due: float | None = time.monotonic() + _FIRST_LOOK
        self._changed: set[str] | None = None  # None while changes can go unheard.
        self._masks: dict[str, int] = {}
        self._is_complete = False
        self.not_before = 0.0
        self._service = _service()
        self._service.add(self)

    def take(self) -> set[str] | None:
        """The directories that have changed since the last call, or None if any may have."""
        if self._service.pid != os.getpid():
            return None
        with self._service.lock:
            self._service.read()
            changed, self._changed = self._changed, set() if self._is_complete else None
        return changed

    def note(self, directory: str | None, *, is_gone: bool = False) -> None:
        if directory is None or self._changed is None:
            self._changed = None
        else:
            self._changed.add(directory)
        if directory and is_gone:
            self._masks.pop(directory, None)
        self.soon(_SETTLING)

    def soon(self, seconds: float) -> None:
        due = max(time.monotonic() + seconds, self.not_before)
        if self.due is None or due < self.due:
            self.due = due
            self._service.wake()

    def cover(self, names: Iterable[str], contents: Iterable[str]) -> None:
        """A directory that is new to the watch counts as changed, as it may have just before."""
        wanted = dict.fromkeys(names, _NAMES) | dict.fromkeys(contents, _ALL)
        with self._service.lock:
            try:
                for directory, mask in wanted.items():
                    if self._masks.get(directory, 0) < mask and self._service.watch(
                        self, directory, mask
                    ):
                        self._masks[directory] = mask
                        self.note(directory)
                self._is_complete = True
            except OSError:  # The user has no instance or watch left, so this jail is polled.
                self._is_complete, self._changed = False, None
                self._service.forget(self)
                self._masks = {}

    @property
    def is_complete(self) -> bool:
        return self._is_complete

    def close(self) -> None:
        if self._service.pid == os.getpid():
            self._service.remove(self)


class _Service:
    def __init__(self) -> None:
        self.pid, self.lock = os.getpid(), threading.RLock()
        self.watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._listeners: dict[int, dict[Watch, str]] = {}
        self._instance: int | None = None
        self._wakeup: tuple[int, int] | None = None  # While the thread runs.
        self._thread: threading.Thread | None = None

    def add(self, watch: Watch) -> None:
        with self.lock:
            self.watches.add(watch)
            if self._wakeup is None:
                self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                with contextlib.suppress(OSError):  # `watch` tries again.
                    self._instance = inotify.init()
                self._thread = threading.Thread(target=self._run, name="jail-git", daemon=True)
                self._thread.start()
            self.wake()

    def remove(self, watch: Watch) -> None:
        """After the last one, it returns when the thread has closed its descriptors."""
        with self.lock:
            self.watches.discard(watch)
            self.forget(watch)
            thread = None if self.watches else self._thread
        if thread and thread is not threading.current_thread():
            thread.join(_TIME_TO_END)  # It goes on if another jail has opened meanwhile.

    def wake(self) -> None:
        with self.lock, contextlib.suppress(BlockingIOError):
            if self._wakeup:
                os.write(self._wakeup[1], b"\0")

    def watch(self, watch: Watch, directory: str, mask: int) -> bool:
        if self._instance is None:
            self._instance = inotify.init()
        try:
            self._listeners.setdefault(inotify.add_watch(self._instance, directory, mask), {})[
                watch
            ] = directory
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return False
        return True

    def forget(self, watch: Watch) -> None:
        for number, listeners in list(self._listeners.items()):
            if listeners.pop(watch, None) and not listeners and self._instance is not None:
                del self._listeners[number]
                with contextlib.suppress(OSError):  # It went with its directory.
                    inotify.rm_watch(self._instance, number)
        self.wake()

    def read(self) -> None:
        while self._instance is not None and (events := inotify.read(self._instance)):
            for event in events:
                is_gone = bool(event.mask & inotify.IGNORED)
                if event.mask & inotify.Q_OVERFLOW:
                    for watch in self.watches:
                        watch.note(None)
                for watch, directory in self._listeners.get(event.watch, {}).items():
                    watch.note(directory, is_gone=is_gone)
                    if (
                        event.name and event.mask & inotify.ISDIR
                    ):  # The watch on that name is stale.
                        watch.note(f"{directory}/{event.name}", is_gone=True)
                if is_gone:
                    self._listeners.pop(event.watch, None)

    def _run(self) -> None:
        while self._wait():
            with self.lock:
                ready = [each for each in self.watches if each.due and each.due <= time.monotonic()]
            while ready:
                self._look(ready.pop())

    def _look(self, watch: Watch) -> None:
        watch.due, began = None, time.monotonic()
        again = watch.look() or not watch.is_complete
        now = time.monotonic()
        watch.not_before = now + min(
            (now - began) * _REST, _LONGEST_REST if watch.is_complete else 5
        )
        if again:
            watch.soon(_FIRST_LOOK)

    def _wait(self) -> bool:
        """False when the last jail has closed. The thread then ends, and leaves no descriptor."""
        with self.lock:
            assert self._wakeup is not None
            if not self.watches:
                for fd in (*self._wakeup, self._instance):
                    if fd is not None:
                        os.close(fd)
                self._wakeup = self._instance = None
                self._listeners.clear()
                return False
            soonest = min((each.due for each in self.watches if each.due), default=None)
        # Events are left to gather in the kernel while a look is due anyway.
        poll = poller(self._wakeup[0], None if soonest else self._instance)
        poll.poll(milliseconds(soonest and soonest - time.monotonic()))
        with self.lock:
            self.read()
            with contextlib.suppress(BlockingIOError):
                os.read(self._wakeup[0], 4096)
        return True


_services: dict[int, _Service] = {}


def _service() -> _Service:
    """A forked worker has neither its parent's thread nor a claim on its events."""
    return _services.setdefault(os.getpid(), _Service())
