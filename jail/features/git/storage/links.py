"""Removing the links by which the user would walk into what a jail wrote, and jail does not search.

`cd link` and a shell's prompt would be enough for git to obey a repository there. Those places are
the state directory, another process's files under /proc, and a parked private repository. A command
sees none of them, so ordinary work makes no such link.
"""

import contextlib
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
_OF_A_PROCESS = r"/proc/\d.*"
_OWN_FILES = r"(/(exe|mounts|fd(/\d+)?))?"  # Where /dev/stdout and /etc/mtab lead.


class _EntersUnsearched(Exception):
    pass


class Links:
    def __init__(self, given: Setup, walk: Walk, tell: Callable[[str], None]) -> None:
        self._setup, self._walk, self._tell = given, walk, tell
        self._checked_version = -1

    def check(self, suspects: Suspects) -> None:
        """Once any link has changed it follows them all, since one can redirect another."""
        version = self._walk.links_version
        if version != self._checked_version:
            links = self._walk.links()
            if ours := writers.left_to_us(suspects()) if links else []:
                mode_of = functools.cache(self._mode_of)
                for link, text in links.items():
                    if _leads_astray(link, mode_of) and self._may_be_planted(link, text, ours):
                        self._remove(link, text)
        self._checked_version = version

    def _mode_of(self, path: str) -> int:
        """Whatever is no link counts as a directory, as a command can make it one later."""
        if re.fullmatch(_OF_A_PROCESS, path):
            if not re.fullmatch(os.path.realpath("/proc/self") + _OWN_FILES, path):
                raise _EntersUnsearched
            return stat.S_IFDIR
        if path == self._setup.state_dir or re.fullmatch(_PARKED, path):
            raise _EntersUnsearched
        return stat.S_IFLNK if os.path.islink(path) else stat.S_IFDIR

    def _may_be_planted(self, link: str, text: str, suspects: list[Writer]) -> bool:
        """An older link that spells out the state directory is the user's. No jail's has lasted."""
        found, suspects = HOST.stat(link), writers.of(suspects, link)
        if not found or not suspects or not self._setup.may_write(link):
            return False
        is_older = all(found.st_ctime_ns < each.since_ns for each in suspects)
        return not (is_older and within(text, self._setup.state_dir))

    def _remove(self, link: str, text: str) -> None:
        with contextlib.suppress(OSError), vetting.made_writable(os.path.dirname(link)):
            if HOST.kind(link) == "link":
                HOST.remove(link)
                self._tell(
                    f"jail removed the link {link}, which a command may have made, as git would "
                    f"obey an unchecked repository behind it; it led to {text}"
                )


def _leads_astray(link: str, mode_of: Callable[[str], int]) -> bool:
    try:
        host.walk(link, mode_of, os.readlink)
    except _EntersUnsearched:
        return True
    except OSError:  # A link has just changed, which the next walk will find.
        pass
    return False
