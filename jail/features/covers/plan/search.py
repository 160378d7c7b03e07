"""Searching granted trees for what the patterns of `hide` and `protect` match.

Jailed code may have written these trees, so the search follows no link and is bounded.
"""

import collections
import contextlib
import errno
import functools
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from jail.errors import SetupError
from jail.linux.mounts import NOTHING_THERE
from jail.plan.machine import Machine
from jail.plan.rules import Access, Rank, Rule, within
from jail.policy.patterns import Glob, Pattern, escaped
from jail.text import printable

MAX_ENTRIES = 2_000_000
MAX_DEPTH = 100
MAX_MATCHES = 2048  # Each is a mount, and so is each writable directory above it.
MAX_CPU_SECONDS = 30
LONGEST_PATH = 2048  # Of a directory that is named in a message, or covered in place of a search.

KEYS = {Access.HIDE: "files.hide", Access.PROTECT: "workspace.protect"}

# The patterns that can still match below a directory, in the profile's order. Each pair is a
# pattern's number, and the position of the glob that the directory's entries are to match.
State = tuple[tuple[int, int], ...]


class PlacedPattern(NamedTuple):
    """A pattern of the profile, placed on this host."""

    given: str
    access: Access  # HIDE or PROTECT.
    pattern: Pattern
    base: str  # Absolute, and without links.


class Search:
    """What to look for, and where. It never changes, so jails can share it."""

    def __init__(
        self,
        entries: list[PlacedPattern],
        roots: Mapping[str, bool],
        hidden: set[str],
        mounted: set[str],
    ) -> None:
        """`roots` says of each tree whether it is writable. `hidden` needs no search.

        The roots in `mounted` are granted only at other paths, so at their own they can match.
        """
        self.mounted = mounted - hidden
        self.entries, self.roots, self.skipped = entries, roots, hidden | roots.keys()
        self._hidden = hidden
        self._globs: list[tuple[Glob | str | None, ...]] = [
            (*filter(None, entry.base.split("/")), *entry.pattern.globs) for entry in entries
        ]
        # Nearly every directory of a tree has the same state.
        self._settled = functools.lru_cache(maxsize=256)(self._settle)
        self.deciding = functools.lru_cache(maxsize=256)(self._decide)

    def starts(self) -> Iterator[tuple[str, State]]:
        """Each root in which something can match. A root is granted by name, and never matches."""
        for root, writable in self.roots.items():
            wanted = (n for n, e in enumerate(self.entries) if writable or e.access == Access.HIDE)
            state = self._settled(frozenset((number, 0) for number in wanted))
            for name in filter(None, root.split("/")):
                state = self.step(state, name, True)[1]
            if state and root not in self._hidden:
                yield root, state

    def step(self, state: State, name: str, is_dir: bool) -> tuple[tuple[int, ...], State]:
        """The numbers of the patterns that match a directory's entry, and the state inside it."""
        matched, inside = [], set()
        for number, position in state:
            globs = self._globs[number]
            glob, is_last = globs[position], position == len(globs) - 1
            if glob is None:
                # As in git. Otherwise `*.lock` would catch git's own locks, and `*key*` a branch.
                if is_dir and (name != ".git" or is_last):
                    inside.add((number, position))
            elif not (name == glob if isinstance(glob, str) else glob.matches(name)):
                continue
            elif is_dir and not is_last:
                inside.add((number, position + 1))
            if is_last and (is_dir or not self.entries[number].pattern.directories_only):
                matched.append(number)
        return tuple(matched), self._settled(frozenset(inside)) if inside else ()

    def _settle(self, reached: frozenset[tuple[int, int]]) -> State:
        """Let `**` match no directory, and drop the patterns that cannot make a difference."""
        pairs = set(reached)
        for number, position in reached:
            if self._globs[number][position] is None and position + 1 < len(self._globs[number]):
                pairs.add((number, position + 1))
        kept: dict[Access, list[tuple[int, int]]] = {access: [] for access in KEYS}
        for number, position in sorted(pairs):
            entry = self.entries[number]
            if entry.pattern.negated and self._takes_all(number, position):
                kept[entry.access].clear()
            elif kept[entry.access] or not entry.pattern.negated:
                kept[entry.access].append((number, position))
        return (*kept[Access.HIDE], *kept[Access.PROTECT])

    def _takes_all(self, number: int, position: int) -> bool:
        """Whether only a final `**` is left of the pattern."""
        only_some = self.entries[number].pattern.directories_only
        return self._globs[number][position:] == (None,) and not only_some

    def _decide(self, matched: tuple[int, ...], inside: State) -> PlacedPattern | None:
        """In each list the last match decides, and hiding beats protection."""
        for access in KEYS:
            last = [self.entries[n] for n in matched if self.entries[n].access == access][-1:]
            if last and not last[0].pattern.negated:
                return last[0]
            # With no exception after it, `name/**` takes one mount, which holds new files too.
            for number, position in reversed(self.only(access, inside)):
                if self.entries[number].pattern.negated:
                    break
                if self._takes_all(number, position):
                    return self.entries[number]
        return None

    def only(self, access: Access, state: State) -> State:
        return tuple(pair for pair in state if self.entries[pair[0]].access == access)


class Searched(NamedTuple):
    """What a plan looked for, and the paths that it found."""

    search: Search
    found: frozenset[str]


class Walk:
    """One bounded pass. Rather than leave a match out, it calls `cannot_finish`, which raises."""

    counts_matches = True

    def __init__(
        self, search: Search, entering: Callable[[str, State], None], machine: Machine | None = None
    ) -> None:
        """`entering` is called before each directory is listed, so it can miss no change."""
        self._machine = machine or Machine()
        self.found: dict[str, Rule] = {}
        self.used: set[str] = set()  # The patterns that matched something.
        self._search, self._entering = search, entering
        self._pending: list[tuple[str, State]] = []
        self._entries, self._deadline = 0, time.thread_time() + MAX_CPU_SECONDS
        self._sizes = collections.Counter[str]()

    def everything(self) -> None:
        self._pending += self._search.starts()
        self._descend()

    def one(self, directory: str, state: State, name: str, is_dir: bool) -> None:
        """Look at one entry of a directory, and at all that is below it."""
        self._visit(directory, state, name, is_dir)
        self._descend()

    def _descend(self) -> None:
        while self._pending:
            directory, state = self._pending.pop()
            try:
                if directory.count("/") > MAX_DEPTH:
                    problem = f"is more than {MAX_DEPTH} directories deep"
                    self.cannot_finish(problem, directory, state)
                else:
                    self._list(directory, state)
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    self.cannot_finish("holds too long a path", directory, state)
                elif error.errno not in NOTHING_THERE:
                    self.cannot_finish(f"cannot be searched ({error.strerror})", directory, state)

    def _list(self, directory: str, state: State) -> None:
        self._entering(directory, state)
        with contextlib.closing(self._machine.entries(directory, enter=True)) as entries:
            for name, is_dir in entries:
                self._visit(directory, state, name, is_dir)

    def _visit(self, directory: str, state: State, name: str, is_dir: bool) -> None:
        self._spend(directory, state)
        matched, inside = self._search.step(state, name, is_dir)
        if not matched and not inside:
            return
        path = f"{directory}/{name}"
        self.used.update(self._search.entries[number].given for number in matched)
        is_skipped = path in self._search.skipped
        if is_skipped and path not in self._search.mounted:
            return
        if entry := self._search.deciding(matched, inside):
            self._add(path, is_dir, entry, state)
            if entry.access == Access.HIDE:
                return
            inside = self._search.only(Access.HIDE, inside)
        if inside and not is_skipped:  # A root has a search of its own.
            self._pending.append((path, inside))

    def _add(self, path: str, is_dir: bool, entry: PlacedPattern, state: State) -> None:
        why = f"{KEYS[entry.access]} has {entry.given}"
        # At this rank, `jail why` advises what does lift it: a grant of the exact path.
        self.found[path] = Rule(path, entry.access, why, Rank.SAFEGUARD, is_dir, path)
        self.used.add(entry.given)
        if self.counts_matches and len(self.found) > MAX_MATCHES:
            branch = self.largest(collections.Counter(map(os.path.dirname, self.found)))
            self.cannot_finish(f"takes the matches past {MAX_MATCHES}", branch, state)

    def _spend(self, directory: str, state: State) -> None:
        self._entries += 1
        self._sizes[directory] += 1
        is_late = self._entries % 64 == 0 and time.thread_time() > self._deadline
        if is_late or self._entries > MAX_ENTRIES:
            bound = f"{MAX_CPU_SECONDS} s of CPU time" if is_late else f"{MAX_ENTRIES} entries"
            self.cannot_finish(f"takes the search past {bound}", self.largest(self._sizes), state)
            self._entries, self._deadline = 0, time.thread_time() + MAX_CPU_SECONDS
            self._sizes.clear()

    def _branch(self, path: str) -> str:
        """The directory at the top of a root that `path` is in."""
        root = max((root for root in self._search.roots if within(path, root)), key=len)
        return "/".join(path.split("/")[: root.count("/") + 2])

    def largest(self, sizes: Mapping[str, int]) -> str:
        branches = collections.Counter[str]()
        for directory, size in sizes.items():
            branches[self._branch(directory)] += size
        return branches.most_common(1)[0][0]

    def cannot_finish(self, problem: str, directory: str, state: State) -> None:
        if directory.count("/") > MAX_DEPTH or len(directory) > LONGEST_PATH:
            directory = self._branch(directory)
        entry = self._search.entries[state[0][0]]
        fix = "narrow the pattern"
        if directory not in self._search.roots:
            exception = f"!{escaped(directory)}/**"
            fix += (
                f", hide the directory with --hide {shlex.quote(directory)}, or leave it open "
                f"by adding {shlex.quote(exception)} to {KEYS[entry.access]}"
            )
        cause = f"{KEYS[entry.access]}: cannot apply {entry.given} in full: {directory} {problem}"
        raise SetupError(printable(f"{cause}; {fix}"))


class LaterWalk(Walk):
    """For an open jail, which one command's odd directory must not end: that is covered whole."""

    counts_matches = False  # `Arrivals` counts them, with those of earlier walks.

    def __init__(self, search: Search, entering: Callable[[str, State], None]) -> None:
        super().__init__(search, entering)
        self.given_up: dict[str, str] = {}  # Why, for each such directory.

    def cannot_finish(self, problem: str, directory: str, state: State) -> None:
        while len(directory) > LONGEST_PATH:
            directory = os.path.dirname(directory)
        if directory in self._search.roots:
            super().cannot_finish(problem, directory, state)
        access = self._search.entries[state[0][0]].access  # Those that hide come first.
        why = KEYS[access]
        self.found[directory] = Rule(directory, access, why, Rank.SAFEGUARD, True, directory)
        self.given_up[directory] = problem
        self._pending = [each for each in self._pending if not within(each[0], directory)]
