"""Noticing new matches of the `hide` and `protect` patterns while a jail is open."""

import errno
import os
import stat
import weakref
from typing import TYPE_CHECKING

from jail.errors import SetupError
from jail.linux import inotify
from jail.plan.plan import Plan
from jail.plan.rules import Rule
from jail.policy.patterns import is_pattern
from jail.text import printable

if TYPE_CHECKING:
    from jail.features.covers.plan.search import Search, State, Walk

_EVENTS = inotify.CREATE | inotify.MOVED_TO | inotify.ONLYDIR | inotify.DONT_FOLLOW
_MOST_BATCHES = 128  # In one `read`, so that a busy tree cannot keep it from returning.


class Arrivals:
    """Watches every directory in which a pattern can match. For one thread at a time.

    inotify does not say who made a file, so those that the jail makes are reported too.
    """

    @classmethod
    def of(cls, plan: Plan) -> "Arrivals | None":
        """None if the plan has no pattern to watch for. Raises SetupError."""
        if not any(map(is_pattern, plan.profile.hide + plan.profile.protect)):
            return None
        from jail.features.covers.plan.search import Searched

        search, planned = plan.facts[Searched]
        return cls(search, planned) if any(search.starts()) else None

    def __init__(self, search: "Search", planned: frozenset[str]) -> None:
        try:
            self._fd = inotify.init()
        except OSError as error:
            raise _cannot_watch(error, "max_user_instances") from None
        self._closer = weakref.finalize(self, os.close, self._fd)
        self._search, self._known = search, set(planned)
        self._watches: dict[int, dict[str, State]] = {}  # A bind mount gives one watch two paths.
        # A granted file holds no match, so the host may replace it, as an editor does.
        self._roots = {root: _identity(root) for root, _ in search.starts() if os.path.isdir(root)}
        try:
            walk = self._walk()
            walk.everything()
        except BaseException:
            self.close()
            raise
        self._early = {path: rule for path, rule in walk.found.items() if path not in planned}

    def fileno(self) -> int:
        """Readable when `read` may have something new. Call `read` once before waiting on it."""
        return self._fd

    def read(self) -> list[Rule]:
        """The matches that have arrived, under their host paths. Never blocks.

        A path comes again when another file takes its place, and every match comes again after
        the kernel has dropped events. A match that is a link is to be covered, not followed.
        Raises SetupError if a match may have been missed.
        """
        if not self._closer.alive:
            return []
        walk = self._walk()
        for _ in range(_MOST_BATCHES):
            if not (events := inotify.read(self._fd)):
                break
            self._check_roots()
            for event in events:
                self._handle(event, walk)
        found, self._early = self._early | walk.found, {}
        rules = [rule for path in sorted(found) if (rule := _as_it_is_now(found[path]))]
        self._count(rules)
        return rules

    def close(self) -> None:
        self._closer()

    def _walk(self) -> "Walk":
        from jail.features.covers.plan.search import Walk

        return Walk(self._search, self._watch)

    def _handle(self, event: inotify.Event, walk: "Walk") -> None:
        if event.mask & inotify.Q_OVERFLOW:
            walk.everything()
        elif event.mask & inotify.IGNORED:
            self._watches.pop(event.watch, None)
        elif event.name:
            for directory, state in list(self._watches.get(event.watch, {}).items()):
                walk.one(directory, state, event.name, bool(event.mask & inotify.ISDIR))

    def _watch(self, directory: str, state: "State") -> None:
        try:
            watch = inotify.add_watch(self._fd, directory, _EVENTS)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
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

    def _count(self, rules: list[Rule]) -> None:
        from jail.features.covers.plan.search import MAX_MATCHES

        self._known.update(rule.path for rule in rules)
        if len(self._known) > MAX_MATCHES:
            self._known = set(filter(os.path.lexists, self._known))
        if len(self._known) > MAX_MATCHES:
            raise SetupError(f"the patterns now match more than {MAX_MATCHES} paths; narrow them")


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
    except OSError as error:
        raise SetupError(printable(f"cannot {rule.access} {rule.path}: {error.strerror}")) from None


def _cannot_watch(error: OSError, limit: str) -> SetupError:
    return SetupError(
        f"cannot watch for new matches of the hide and protect patterns ({error.strerror}); "
        f"raise fs.inotify.{limit} with sysctl, or narrow the patterns"
    )
