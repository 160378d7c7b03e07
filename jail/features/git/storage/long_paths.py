"""Keeping all that a command writes within the length of path that jail can search.

Git cannot use a longer path either, but it could once the user has moved a directory above it.
"""

import errno
import os
from collections.abc import Callable

from jail.features.git.storage import vetted, vetting, writers
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.writers import Suspects
from jail.plan.rules import ancestors
from jail.plan.walk import LONGEST_USABLE, Walk


def _first_of_length(length: int, path: str) -> str:
    """Among `path` and the directories above it, from the top."""
    on_the_way = reversed([path, *ancestors(path)])
    return next(each for each in on_the_way if len(os.fsencode(each)) >= length)


class LongPaths:
    def __init__(self, given: Setup, walk: Walk, tell: Callable[[str], None]) -> None:
        self._setup, self._walk, self._tell = given, walk, tell
        self._record = vetted.Record(given.state_dir, given.name_in_store)
        self.read_only: set[str] = set()  # The ends that stay where they are.

    def shorten(self, suspects: Suspects) -> bool:
        """Move the end of each new such path halfway up. True if it has moved any."""
        ends: dict[str, list[object]] = {}  # With what tells that a command has been below one.
        for path in sorted(self._walk.overlong()):
            if self._setup.may_write(end := _first_of_length(LONGEST_USABLE, path)):
                ends.setdefault(end, []).append(_ctime(path))
        self.read_only &= ends.keys()
        has_moved = False
        for end in sorted(ends.keys() - self.read_only):
            is_known = self._record.get(end).get("ctimes") == ends[end]
            around = [] if is_known else writers.of(suspects(), end)
            if not is_known and not around:
                self._record.add(end, None, ctimes=ends[end])
            if writers.left_to_us(around) and self._move_up(end):
                has_moved = True
            else:
                self.read_only.add(end)
        return has_moved

    def _move_up(self, end: str) -> bool:
        halfway = _first_of_length(LONGEST_USABLE // 2, end)
        problem = f"jail cannot search a path of over 4,095 bytes below {halfway[:200]}..."
        try:
            if not self._setup.may_write(halfway):
                raise PermissionError(errno.EACCES, "it lies outside the jail")
            with vetting.made_writable(end):
                aside = vetting.set_aside(end, beside=f"{halfway}/deep")
        except FileNotFoundError:
            return False
        except OSError as error:
            self._tell(f"{problem}, nor move it up ({error.strerror}); do not run git there")
            return False
        self._tell(f"{problem}, so it moved its end up, to {os.path.basename(aside)}")
        return True


def _ctime(path: str) -> int:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0
