"""Files with a second name that gets round their rule.

Mounts cover names, not files. So a jail that may run `ln .env notes.txt` today can read the file
through `notes.txt` tomorrow, when `.env` is hidden. Making a link leaves a plan fresh, so this
looks again at each launch.
"""

import collections
import contextlib
import itertools
import os
import shlex
import stat
from collections.abc import Iterable, Iterator

from jail.plan import untrusted
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rank, Rule, decide, enclosing, within

MAX_EXAMINED = 1_000  # Entries whose count of names is read at each launch.
MAX_SEARCHED = 20_000  # Entries searched for a second name, only when some file has one.
_MAX_WARNINGS = 3
_OBJECTS = "/.git/objects/"
# pnpm, uv and `git clone --local` share these files between projects on purpose.
_SHARED = ("/node_modules/", "/site-packages/", _OBJECTS)
_HIDDEN, _OUTSIDE, _READ_ONLY, _WRITABLE = "hidden", "outside the jail", "read-only", "writable"


class HardLinks:
    """Finds such files for one plan. Where to look is worked out only once."""

    def __init__(self, plan: Plan, by_origin: dict[str, Rule]) -> None:
        self._plan, self._rules = plan, by_origin
        self._states = {plan.host.resolve(state).path for state in plan.host.state_dirs}
        self._record = untrusted.Record(plan.host)
        granted = [
            path
            for path, rule in by_origin.items()
            if self._is_granted(rule) and not self._is_part(path)
        ]
        writable = [path for path in granted if self._access(path) == _WRITABLE]
        guarded = [path for path in by_origin if self._is_guarded(path, bool(writable))]
        self._guarded_files = [path for path in guarded if not by_origin[path].is_dir]
        self._examined = [path for path in guarded if by_origin[path].is_dir]
        self._searched = granted
        for path in writable:
            # A jail can only link within one mount, so it needs a wider tree than this one.
            wider = self._record.tree_of(os.path.dirname(path))
            if wider or path != plan.workspace:
                self._examined.append(path)
            if wider and wider not in by_origin:
                self._searched.append(wider)

    def _is_granted(self, rule: Rule) -> bool:
        offered = rule.rank == Rank.SYSTEM and rule.access != Access.WRITE
        return rule.access in (Access.READ, Access.WRITE) and not offered

    def _is_part(self, path: str) -> bool:
        """Whether the rule only pins a directory of the writable tree around it."""
        rule, outer = self._rules[path], enclosing(self._rules, path)
        return rule.pinned and outer is not None and outer.access == Access.WRITE

    def _is_guarded(self, path: str, can_write: bool) -> bool:
        """Hidden or read-only, in a place where some jail could have linked to it."""
        rule, outer = self._rules[path], enclosing(self._rules, path)
        if path in self._states or path == self._plan.workspace:
            return False
        protected = rule.access == Access.READ and rule.rank not in (Rank.SYSTEM, Rank.PROGRAM)
        if rule.visible and not (protected and can_write):
            return False
        in_a_grant = outer is not None and self._is_granted(outer)
        return in_a_grant or self._record.tree_of(path) is not None

    def _access(self, path: str) -> str:
        rule = decide(self._rules, path)
        if rule is None:
            return _OUTSIDE
        if not rule.visible:
            return _HIDDEN
        staged = self._plan.is_staged and within(path, self._plan.workspace)
        return _WRITABLE if rule.access == Access.WRITE and not staged else _READ_ONLY

    def warnings(self) -> list[str]:
        found = itertools.chain(self._of_guarded_files(), self._of_trees())
        said = list(dict.fromkeys(found))
        if len(said) > _MAX_WARNINGS:
            said[_MAX_WARNINGS:] = [f"and {len(said) - _MAX_WARNINGS} more such hard links"]
        return said

    def _of_guarded_files(self) -> Iterator[str]:
        names = collections.Counter(
            (_shared_inode(path), self._access(path)) for path in self._guarded_files
        )
        for path in self._guarded_files:
            if (inode := _shared_inode(path)) and not self._is_shared_on_purpose(path):
                with contextlib.suppress(OSError):
                    if names[inode, self._access(path)] == os.lstat(path).st_nlink:
                        continue  # All of its names are under the same rule.
                tree = self._record.tree_of(os.path.dirname(path)) or self._plan.workspace
                yield (
                    f"{path} is {self._access(path)}, but a hard link to it would not be, and it "
                    f"has one; find it with `find {shlex.quote(tree)} -samefile "
                    f"{shlex.quote(path)}`, and remove it"
                )

    def _is_shared_on_purpose(self, path: str) -> bool:
        return self._access(path) != _HIDDEN and any(part in path for part in _SHARED)

    def _of_trees(self) -> Iterator[str]:
        suspects = collections.defaultdict[int, list[str]](list)
        for path, _ in self._files(self._examined, MAX_EXAMINED):
            if inode := _shared_inode(path):
                suspects[inode].append(path)
        if not suspects:
            return
        tops = [top for top in self._searched if self._can_matter(top, suspects.values())]
        for other, inode in self._files(tops, MAX_SEARCHED):
            for path in suspects.get(inode, ())[:_MAX_WARNINGS]:
                for guarded, opened in ((path, other), (other, path)):
                    if guarded not in self._guarded_files and self._gets_round(guarded, opened):
                        yield (
                            f"{guarded} is {self._access(guarded)}, but its hard link {opened} is "
                            f"{self._access(opened)}; replace that link with a copy"
                        )

    def _can_matter(self, top: str, suspects: Iterable[list[str]]) -> bool:
        """Spares a writable workspace the search when its files are only shared with a cache."""
        access = self._access(top)
        return any(
            self._access(path) != access and not self._is_shared_and_read_only(path)
            for paths in suspects
            for path in paths
        )

    def _is_shared_and_read_only(self, path: str) -> bool:
        return self._access(path) == _READ_ONLY and self._is_shared_on_purpose(path)

    def _gets_round(self, guarded: str, opened: str) -> bool:
        closed, wider = self._access(guarded), self._access(opened)
        if closed == _HIDDEN:
            widens = wider in (_READ_ONLY, _WRITABLE)
        else:
            # A command writes only its private repository, so it cannot reach those objects.
            widens = closed != _WRITABLE and wider == _WRITABLE and _OBJECTS not in opened
        if not widens or self._is_shared_on_purpose(guarded):
            return False
        with contextlib.suppress(OSError):  # Equal inode numbers may be on different devices.
            return os.path.samefile(guarded, opened)
        return False

    def _files(self, tops: list[str], limit: int) -> Iterator[tuple[str, int]]:
        """Paths and inodes, shallowest first. It follows no link, and enters no other rule."""
        pending = collections.deque(tops)
        while pending and limit > 0:
            directory = pending.popleft()
            try:
                with os.scandir(directory) as listing:
                    entries = list(itertools.islice(listing, limit))
                limit -= len(entries)
                for entry in entries:
                    if entry.is_file(follow_symlinks=False):
                        yield entry.path, entry.inode()
                    elif entry.is_dir(follow_symlinks=False) and self._is_plain(entry.path):
                        pending.append(entry.path)
            except NotADirectoryError:
                yield directory, _shared_inode(directory)
            except OSError:
                continue

    def _is_plain(self, directory: str) -> bool:
        return directory not in self._rules or self._is_part(directory)


def _shared_inode(path: str) -> int:
    """The inode of a regular file that has another name, or else 0."""
    try:
        found = os.lstat(path)
    except OSError:
        return 0
    return found.st_ino if stat.S_ISREG(found.st_mode) and found.st_nlink > 1 else 0
