"""Searching granted trees for what the patterns of `hide` and `protect` match.

Jailed code may have written these trees, so the search follows no link and is bounded.
"""

import collections
import contextlib
import errno
import os
import shlex
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jail.errors import SetupError
from jail.features.covers.matching import KEYS, PlacedPattern, Search, State
from jail.linux.mounts import NOTHING_THERE
from jail.plan.machine import Machine
from jail.plan.rules import Access, Rank, Rule, within
from jail.policy.patterns import escaped
from jail.text import printable

MAX_ENTRIES = 2_000_000
MAX_DEPTH = 100
MAX_MATCHES = 2048  # Each is a mount, and so is each writable directory above it.
MAX_CPU_SECONDS = 30
LONGEST_PATH = 2048  # Of a directory that is named in a message, or covered in place of a search.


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
