"""Removing the links by which the user would walk into what a jail wrote, and jail does not search.

`cd link` and a shell's prompt would be enough for git to obey a repository there. Those places are
the state directory, another process's files under /proc, and a parked private repository. A command
sees none of them, so it has no use for such a link.
"""

import functools
import os
import re
import stat
from collections.abc import Callable

from jail.features.git.storage import vetting, writers
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.writers import Suspects, Writer
from jail.plan import host
from jail.plan.rules import within
from jail.plan.walk import Walk

_PARKED = r".*/\.git/jail-\w+"  # See `Place.parked_root`.
_OUTPUT_OF_INIT = r"/proc/1(/fd(/[012])?)?"  # A container's logs are often linked there.


class _EntersUnsearched(Exception):
    pass


class Links:
    def __init__(self, given: Setup, walk: Walk, tell: Callable[[str], None]) -> None:
        self._setup, self._walk, self._tell = given, walk, tell
        self._checked_version, self._checked = -1, dict[str, str]()

    def check(self, suspects: Suspects) -> None:
        """Once any link has changed it follows them all, since one can redirect another."""
        version = self._walk.links_version
        if version != self._checked_version:
            links = self._walk.links()
            if ours := writers.left_to_us(suspects()) if links else []:
                mode_of = functools.cache(self._mode_of)
                for link, text in links.items():
                    way = _way_to_unsearched(link, text, mode_of)
                    if way and self._checked.get(link) == text:  # It was here at the last check.
                        way = [path for path in way if not link.startswith(f"{path}/")]
                    if way and self._may_be_planted(way, writers.of(ours, link)):
                        self._remove(link, text)
            self._checked = links
        self._checked_version = version

    def _mode_of(self, path: str) -> int:
        """Whatever is no link counts as a directory, as a command can make it one later."""
        if re.match(r"/proc/\d", path):
            is_own = within(path, os.path.realpath("/proc/self"))  # Where /dev/stdout leads.
            is_own_file = is_own and not path.endswith(("/root", "/cwd"))
            if not is_own_file and not re.fullmatch(_OUTPUT_OF_INIT, path):
                raise _EntersUnsearched
            return stat.S_IFDIR
        if path == self._setup.state_dir or re.fullmatch(_PARKED, path):
            raise _EntersUnsearched
        return stat.S_IFLNK if os.path.islink(path) else stat.S_IFDIR

    def _may_be_planted(self, way: list[str], suspects: list[Writer]) -> bool:
        """It is the user's own if no command has made, moved or removed anything on its way."""
        given = self._setup
        if not suspects or not given.may_write(way[0]):
            return False
        since_ns = min(each.since_ns for each in suspects)
        movable = (path for path in way if given.may_write(path) and path not in given.trees)
        return any(not found or found.st_ctime_ns >= since_ns for found in map(HOST.stat, movable))

    def _remove(self, link: str, text: str) -> None:
        with vetting.made_writable(os.path.dirname(link)):
            if HOST.kind(link) == "link":
                HOST.remove(link)
                self._tell(
                    f"jail removed the link {link}, which a command may have made, as git would "
                    f"obey an unchecked repository behind it; it led to {text}"
                )


def _way_to_unsearched(link: str, text: str, mode_of: Callable[[str], int]) -> list[str]:
    """The link and each path that it passes, if it gets to such a place."""
    way = [link]

    def passing(path: str) -> int:
        way.append(path)
        return mode_of(path)

    try:
        host.walk(os.path.join(os.path.dirname(link), text), passing, os.readlink)
    except _EntersUnsearched:
        return way
    except OSError:  # A link has just changed, which the next walk will find.
        pass
    return []
