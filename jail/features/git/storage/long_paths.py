"""Keeping all that a command writes within the length of path that jail can search.

Git cannot use a longer path either, but it could once the user has moved a directory above it.
"""

import contextlib
import os
from collections.abc import Callable

from jail.features.git.storage import vetting, writers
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
        self.read_only: set[str] = set()  # They were there before this jail could write.

    def shorten(self, suspects: Suspects) -> bool:
        """Move the deep end of each such tree halfway up. True if it has moved any."""
        ends = {_first_of_length(LONGEST_USABLE, path) for path in self._walk.overlong()}
        self.read_only &= ends
        has_moved = False
        for end in filter(self._setup.may_write, sorted(ends - self.read_only)):
            halfway = _first_of_length(LONGEST_USABLE // 2, end)
            is_planted = writers.of(writers.left_to_us(suspects()), end)
            if is_planted and self._setup.may_write(halfway):
                with contextlib.suppress(FileNotFoundError), vetting.made_writable(end):
                    vetting.set_aside(end, beside=f"{halfway}/deep")
                    has_moved = True
                    self._tell(
                        f"jail cannot search a path of over 4,095 bytes, so it moved the end of "
                        f"one up, to a directory deep{vetting.SET_ASIDE} in {halfway[:200]}..."
                    )
            else:
                self.read_only.add(end)
        return has_moved
