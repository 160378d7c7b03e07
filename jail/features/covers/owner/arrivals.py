"""Noticing new matches of the `hide` and `protect` patterns while a jail is open."""

import collections
import errno
import os
import stat
import weakref
from collections.abc import Callable

from jail.errors import SetupError
from jail.features.covers.matching import State
from jail.features.covers.plan.search import MAX_MATCHES, LaterWalk, Searched
from jail.linux import inotify
from jail.plan.rules import Rule, ancestors, within
from jail.text import printable

_EVENTS = inotify.CREATE | inotify.MOVED_TO | inotify.ONLYDIR | inotify.DONT_FOLLOW
_MOST_BATCHES = 128  # In one `read`, so that a busy tree cannot keep it from returning.


class Arrivals:
    """Watches every directory in which a pattern can match. For one thread at a time.

    inotify does not say who made a file, so those that the jail makes are reported too.
    """

    def __init__(self, searched: Searched) -> None:
        """Raises SetupError."""
        search, planned = searched
        try:
            self._fd = inotify.init()
        except OSError as error:
            raise _cannot_watch(error, "max_user_instances") from None
        self._closer = weakref.finalize(self, os.close, self._fd)
        self._search, self._planned, self._known = search, planned, set(planned)
        self._given_up: set[str] = set()  # Covered whole, so what is below them does not count.
        self._watches: dict[int, dict[str, State]] = {}  # A bind mount gives one watch two paths.
        # A granted file holds no match, so the host may replace it, as an editor does.
        self._roots = {root: _identity(root) for root, _ in search.starts() if os.path.isdir(root)}
        self._first, self._is_open = LaterWalk(search, self._watch), False
        try:
            self._first.everything()
        except BaseException:
            self.close()
            raise
        self._is_open = True
        for path in planned:
            self._first.found.pop(path, None)

    def fileno(self) -> int:
        """Readable when `read` may have something new. Call `read` once before waiting on it."""
        return self._fd

    def read(self, warn: Callable[[str], None]) -> list[Rule]:
        """The matches that have arrived, under their host paths. Never blocks.

        A path comes again when another file takes its place, and every match comes again after
        the kernel has dropped events. A match that is a link is to be covered, not followed.
        Raises SetupError if a match may have been missed.
        """
        if not self._closer.alive:
            return []
        walk = LaterWalk(self._search, self._watch)
        walk.found, self._first.found = self._first.found, {}
        walk.given_up, self._first.given_up = self._first.given_up, {}
        for _ in range(_MOST_BATCHES):
            if not (events := inotify.read(self._fd)):
                break
            self._check_roots()
            for event in events:
                self._handle(event, walk)
        self._make_room(walk)
        for directory, problem in walk.given_up.items():
            if directory not in self._given_up and not self._is_given_up(directory):
                warn(printable(f"{directory} {problem}, so the patterns now cover all of it"))
        self._given_up.update(walk.given_up)
        paths = sorted(path for path in walk.found if not self._is_given_up(path))
        return [rule for path in paths if (rule := _as_it_is_now(walk.found[path]))]

    def _is_given_up(self, path: str) -> bool:
        return not self._given_up.isdisjoint(ancestors(path))

    def close(self) -> None:
        self._closer()

    def _handle(self, event: inotify.Event, walk: LaterWalk) -> None:
        if event.mask & inotify.Q_OVERFLOW:
            walk.everything()
        elif event.mask & inotify.IGNORED:
            self._watches.pop(event.watch, None)
        elif event.name:
            for directory, state in list(self._watches.get(event.watch, {}).items()):
                walk.one(directory, state, event.name, bool(event.mask & inotify.ISDIR))

    def _watch(self, directory: str, state: State) -> None:
        try:
            watch = inotify.add_watch(self._fd, directory, _EVENTS)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                if self._is_open:  # The walk then covers the directory.
                    raise OSError(error.errno, "fs.inotify.max_user_watches is reached") from None
                raise _cannot_watch(error, "max_user_watches") from None
            raise
        # A directory that was renamed keeps its watch, and loses its old path here.
        paths = self._watches.get(watch, {})
        kept = {path: old for path, old in paths.items() if _identity(path) == _identity(directory)}
        self._watches[watch] = kept | {directory: state}

    def _check_roots(self) -> None:
        """The jail keeps a tree that the host moves away, and host paths no longer lead into it."""
        for root, identity in self._roots.items():
            if _identity(root) != identity:
                raise SetupError(f"{printable(root)} was moved or replaced; open a new jail")

    def _make_room(self, walk: LaterWalk) -> None:
        """Each match is a mount, so past the limit the directory with most new ones is covered."""
        self._known.update(path for path in walk.found if not self._is_given_up(path))
        if len(self._known) > MAX_MATCHES:
            self._known = set(filter(os.path.lexists, self._known))
        while len(self._known) > MAX_MATCHES:
            counts = collections.Counter(map(os.path.dirname, self._known - self._planned))
            for root in self._search.roots:  # A grant cannot be, so its own matches stay mounts.
                del counts[root]
            if not counts or len(self._planned) + counts.total() <= MAX_MATCHES:
                return
            directory, most = counts.most_common(1)[0]
            if most * 2 < counts.total():
                directory = walk.largest(counts)
            problem = f"takes the matches past {MAX_MATCHES}"
            walk.cannot_finish(problem, directory, self._state_of(directory))
            self._known = {path for path in self._known if directory not in ancestors(path)}

    def _state_of(self, directory: str) -> State:
        return next(state for root, state in self._search.starts() if within(directory, root))


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def _as_it_is_now(rule: Rule) -> Rule | None:
    try:
        return rule._replace(is_dir=stat.S_ISDIR(os.lstat(rule.path).st_mode))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:  # A command has closed a directory above it, which the fork server can enter.
        return rule


def _cannot_watch(error: OSError, limit: str) -> SetupError:
    return SetupError(
        f"cannot watch for new matches of the hide and protect patterns ({error.strerror}); "
        f"raise fs.inotify.{limit} with sysctl, or narrow the patterns"
    )
