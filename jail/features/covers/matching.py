"""Matching the patterns of `hide` and `protect` one name at a time. It reads no directory."""

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jail.plan.rules import Access, ancestors
from jail.policy.patterns import Glob, Pattern
from jail.policy.set_aside import former_name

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

    @functools.cached_property
    def _starts(self) -> dict[str, State]:
        return dict(self.starts())

    def hides(self, path: str, is_dir: bool) -> bool:
        """Whether a search would hide that path, or a directory above it, if it were there."""
        root = next((each for each in (path, *ancestors(path)) if each in self.roots), "")
        state, names = self._starts.get(root, ()), path[len(root) :].split("/")[1:]
        for depth, name in enumerate(names, 1):
            matched, state = self.step(state, name, is_dir or depth < len(names))
            if (entry := self.deciding(matched, state)) and entry.access == Access.HIDE:
                return True
        return False

    def step(self, state: State, name: str, is_dir: bool) -> tuple[tuple[int, ...], State]:
        """The numbers of the patterns that match a directory's entry, and the state inside it."""
        matched, inside = [], set()
        former = former_name(name)  # What jail has renamed still matches.
        for number, position in state:
            globs = self._globs[number]
            glob, is_last = globs[position], position == len(globs) - 1
            if is_dir and former != name and self._is_in_its_namesake(number, position, former):
                inside.add((number, position))
            if glob is None:
                # As in git. Otherwise `*.lock` would catch git's own locks, and `*key*` a branch.
                if is_dir and (name != ".git" or is_last):
                    inside.add((number, position))
            elif not (_matches(glob, name) or (former != name and _matches(glob, former))):
                continue
            elif is_dir and not is_last:
                inside.add((number, position + 1))
            if is_last and (is_dir or not self.entries[number].pattern.directories_only):
                matched.append(number)
        return tuple(matched), self._settled(frozenset(inside)) if inside else ()

    def _is_in_its_namesake(self, number: int, position: int, former: str) -> bool:
        """Whether it may be NAME/NAME.held-by-jail. That is not certain, so no `!` follows it."""
        outer = self._globs[number][position - 1] if position else None
        is_negated = self.entries[number].pattern.negated
        return outer is not None and not is_negated and _matches(outer, former)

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


def _matches(glob: Glob | str, name: str) -> bool:
    return name == glob if isinstance(glob, str) else glob.matches(name)
