"""One inotify instance for all of a process's jails, as a user has only 128.

One thread reads its events and takes the urgent looks. A second takes the others, which run git.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from jail.linux import inotify
from jail.linux.descriptors import milliseconds, poller

_ANY_FILE = inotify.MODIFY | inotify.DONT_FOLLOW | inotify.MASK_ADD
_NEW_NAME = inotify.CREATE | inotify.MOVED_TO
_NAMES = _NEW_NAME | inotify.ATTRIB | inotify.DONT_FOLLOW | inotify.MASK_ADD
_ALL = _NAMES | _ANY_FILE | inotify.DELETE | inotify.MOVED_FROM
_SETTLING = 0.15  # Seconds after an event, since git writes several files in a row.
_FIRST_LOOK, _FIRST_URGENT_LOOK = 0.25, 0.03  # A jail that ends sooner never pays for watches.
_REST = 20  # Between looks, in multiples of the time that one takes, up to `_LONGEST_REST`.
_LONGEST_REST, _LONGEST_WHEN_POLLING = 0.6, 5
_BETWEEN_READS = 0.002  # So that a build's events come in batches.
_TIME_TO_END = 0.05


class Watch:
    """One jail's directories. A thread calls `look`, which says whether to come again."""

    def __init__(
        self,
        look: Callable[[], bool],
        end_jail: Callable[[Exception], None],
        is_urgent: Callable[[str], bool] | None = None,
    ) -> None:
        """`end_jail` gets whatever `look` raises.

        With `is_urgent`, it hears only of new directories and of the paths that this accepts.
        """
        self.look, self.end_jail, self.is_urgent = look, end_jail, is_urgent
        self.due: float | None = time.monotonic() + (
            _FIRST_URGENT_LOOK if is_urgent else _FIRST_LOOK
        )
        self._changed: set[str] | None = None  # None while changes can go unheard.
        self._masks: dict[str, int] = {}
        self.is_complete = False
        self.not_before = 0.0
        self._service = _services.setdefault(os.getpid(), _Service())
        try:
            self._service.add(self)
        except BaseException:
            self.close()
            raise

    def take(self) -> set[str] | None:
        """The watched paths that have changed since the last call, or None if any may have."""
        if self._service.pid != os.getpid():
            return None
        with self._service.lock:
            self._service.read()
            changed, self._changed = self._changed, set() if self.is_complete else None
        return changed

    def hear(self, watched: str, event: inotify.Event) -> None:
        if event.mask == inotify.ATTRIB and self._masks.get(watched) == _NAMES:
            return  # A file's mode or times. A directory's event also has ISDIR.
        path = f"{watched}/{event.name}" if event.name else watched
        is_directory = bool(event.name and event.mask & inotify.ISDIR)
        if is_directory and path in self._masks and event.mask & _NEW_NAME:
            below = f"{path}/"  # These watches went with the directory that had this name.
            self._masks = {p: mask for p, mask in self._masks.items() if not p.startswith(below)}
        if is_directory or event.mask & inotify.IGNORED:  # The watch on that name is stale.
            self._masks.pop(path, None)
        if self.is_urgent is None or is_directory:
            self._note(watched, path, seconds=_SETTLING if self.is_urgent is None else 0)
        elif not event.name or self.is_urgent(path):
            self._masks.pop(path if event.name else "", None)
            self.not_before = 0
            self._note(watched, path, seconds=0)

    def hear_of_overflow(self) -> None:
        self._changed = None
        self.soon(_SETTLING)

    def _note(self, *paths: str, seconds: float) -> None:
        if self._changed is not None:
            self._changed.update(paths)
        self.soon(seconds)

    def soon(self, seconds: float) -> None:
        due = max(time.monotonic() + seconds, self.not_before)
        if self.due is None or due < self.due:
            self.due = due
            self._service.wake(self)

    def cover(self, names: Iterable[str], contents: Iterable[str] = ()) -> list[str]:
        """Returns the paths that it has no permission to watch.

        In the directories `names` only new names count, and the owners and modes of directories.
        In `contents`, which can be files, every change counts. A path that is new to the watch
        counts as changed, as it may have just before.
        """
        wanted, refused = dict.fromkeys(names, _NAMES) | dict.fromkeys(contents, _ALL), []
        with self._service.lock:
            if not self._service.has(self):  # It was closed during this look.
                return []
            try:
                for path, mask in wanted.items():
                    try:
                        self._add(path, mask)
                    except PermissionError:
                        refused.append(path)
                self.is_complete = True
            except OSError:  # The user has no instance or watch left, so this jail is polled.
                self.is_complete, self._changed = False, None
                self._service.forget(self)
                self._masks = {}
        return refused

    def _add(self, path: str, mask: int) -> None:
        if self._masks.get(path, 0) < mask and self._service.watch(self, path, mask):
            self._masks[path] = mask
            self._note(path, seconds=0 if self.is_urgent else _SETTLING)

    def close(self) -> None:
        if self._service.pid == os.getpid():
            self._service.remove(self)


class _Service:
    def __init__(self) -> None:
        self.pid, self.lock = os.getpid(), threading.Condition()
        self._watches: weakref.WeakSet[Watch] = weakref.WeakSet()
        self._listeners: dict[int, dict[Watch, str]] = {}
        self._instance: int | None = None
        self._wakeup: tuple[int, int] | None = None  # While the reader runs.
        self._threads: dict[bool, threading.Thread] = {}  # By whether it is the reader.

    def add(self, watch: Watch) -> None:
        with self.lock:
            self._watches.add(watch)
            if self._wakeup is None:
                self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                with contextlib.suppress(OSError):  # `watch` tries again.
                    self._instance = inotify.init()
            for is_reader in {True, watch.is_urgent is not None} - self._threads.keys():
                thread = threading.Thread(target=self._run, args=[is_reader], name="jail-watch")
                thread.daemon = True
                thread.start()  # If this fails, the next jail must try again.
                self._threads[is_reader] = thread
            self.wake(watch)

    def has(self, watch: Watch) -> bool:
        return watch in self._watches

    def remove(self, watch: Watch) -> None:
        """After the last one, it returns when the reader has closed its descriptors."""
        with self.lock:
            self._watches.discard(watch)
            self.forget(watch)
            ending = [] if self._watches else list(self._threads.values())
            if ending:
                self.wake(None)
            elif not self._threads:  # None could be started.
                self._close()
        for thread in ending:
            if thread is not threading.current_thread():
                thread.join(_TIME_TO_END)  # It goes on if another jail has opened meanwhile.

    def wake(self, watch: Watch | None) -> None:
        with self.lock, contextlib.suppress(BlockingIOError):
            if watch is None or watch.is_urgent is None:
                self.lock.notify()
            if self._wakeup and (watch is None or watch.is_urgent):
                os.write(self._wakeup[1], b"\0")

    def watch(self, watch: Watch, path: str, mask: int) -> bool:
        if self._instance is None:
            self._instance = inotify.init()
            self.wake(None)
        try:
            number = inotify.add_watch(self._instance, path, mask)
        except (FileNotFoundError, NotADirectoryError):
            return False
        self._listeners.setdefault(number, {})[watch] = path
        return True

    def forget(self, watch: Watch) -> None:
        for number, listeners in list(self._listeners.items()):
            if listeners.pop(watch, None) and not listeners and self._instance is not None:
                del self._listeners[number]
                with contextlib.suppress(OSError):  # It went with its directory.
                    inotify.rm_watch(self._instance, number)

    def read(self) -> None:
        while self._instance is not None and (events := inotify.read(self._instance)):
            for event in dict.fromkeys(events):
                for watch in self._watches if event.mask & inotify.Q_OVERFLOW else ():
                    watch.hear_of_overflow()
                for watch, path in self._listeners.get(event.watch, {}).items():
                    watch.hear(path, event)
                if event.mask & inotify.IGNORED:
                    self._listeners.pop(event.watch, None)

    def _own(self, is_reader: bool) -> list[Watch]:
        return [each for each in self._watches if (each.is_urgent is not None) == is_reader]

    def _run(self, is_reader: bool) -> None:
        while self._wait(is_reader):
            with self.lock:
                ready = [w for w in self._own(is_reader) if w.due and w.due <= time.monotonic()]
            while ready:
                _look(ready.pop())

    def _wait(self, is_reader: bool) -> bool:
        """False when the last jail has closed. The thread then ends, and leaves no descriptor."""
        with self.lock:
            if not self._watches:
                del self._threads[is_reader]
                if is_reader:
                    self._close()
                return False
            soonest = min((each.due for each in self._own(is_reader) if each.due), default=None)
            seconds = soonest and soonest - time.monotonic()
            if not is_reader:
                self.lock.wait(seconds)
                return True
            assert self._wakeup is not None
            wakeup, poll = self._wakeup[0], poller(self._wakeup[0], self._instance)
        if any(fd != wakeup for fd, _ in poll.poll(milliseconds(seconds))):
            time.sleep(_BETWEEN_READS)
        with self.lock:
            self.read()
            with contextlib.suppress(BlockingIOError):
                os.read(wakeup, 4096)
        return True

    def _close(self) -> None:
        for fd in (*(self._wakeup or ()), self._instance):
            if fd is not None:
                os.close(fd)
        self._wakeup = self._instance = None
        self._listeners.clear()


def _look(watch: Watch) -> None:
    watch.due, began = None, time.monotonic()
    try:
        again = watch.look() or not watch.is_complete
    except Exception as error:  # Whatever it is, this thread must go on for the other jails.
        watch.end_jail(error)
        return
    now, longest = time.monotonic(), _LONGEST_REST if watch.is_complete else _LONGEST_WHEN_POLLING
    watch.not_before = now + min((now - began) * _REST, longest)
    if again:
        watch.soon(_FIRST_LOOK)


# A forked worker has neither its parent's threads nor a claim on its events.
_services: dict[int, _Service] = {}
