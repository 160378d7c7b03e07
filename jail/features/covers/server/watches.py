"""One inotify instance for all of a fork server's jails, since a user may have only 128."""

import contextlib
import os
from collections.abc import Callable

from jail.linux import inotify
from jail.linux.loop import Loop

# Is told of a path that has a new file. "/" means that events were lost.
Listener = Callable[[str], None]


class Watches:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._instance: int | None = None
        self._listeners: dict[int, set[tuple[Listener, str]]] = {}

    def add(self, directory: int, name: str, listener: Listener) -> int:
        """Watch an open directory, which the listener calls `name`. Raises OSError at a limit."""
        if self._instance is None:
            self._instance = instance = inotify.init()
            self._loop.watch(instance, lambda: self._dispatch(instance))
        mask = inotify.CREATE | inotify.MOVED_TO | inotify.ONLYDIR
        watch = inotify.add_watch(self._instance, f"/proc/self/fd/{directory}", mask)
        self._listeners.setdefault(watch, set()).add((listener, name))
        return watch

    def remove(self, watch: int, name: str, listener: Listener) -> None:
        self._listeners[watch].remove((listener, name))
        if self._instance is not None and not self._listeners[watch]:
            del self._listeners[watch]
            with contextlib.suppress(OSError):  # It went with its directory.
                inotify.rm_watch(self._instance, watch)

    def _dispatch(self, instance: int) -> None:
        for event in inotify.read(instance):
            if event.mask & inotify.Q_OVERFLOW:
                for listener, _ in set().union(*self._listeners.values()):
                    listener("/")
            elif event.name:
                for listener, directory in self._listeners.get(event.watch, ()):
                    listener(os.path.join(directory, event.name))
