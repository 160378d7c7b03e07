"""Finding hidden paths under the names that jail gives to what it sets aside.

Any jail may have done that, so the names on the host are the only record.
"""

import errno
import functools
import os
from typing import NamedTuple

from jail.features.covers.plan.planning import RenamablePaths
from jail.linux.mounts import NOTHING_THERE
from jail.plan.plan import Plan
from jail.policy.set_aside import former_name


class Found(NamedTuple):
    renamed: set[str]
    unlistable: set[str]  # Directories in which more could be.


def find(plan: Plan) -> Found:
    found, renamable = Found(set(), set()), plan.facts[RenamablePaths]

    @functools.cache
    def listing(directory: str) -> dict[str, list[os.DirEntry[str]]]:
        """Each entry is under its name, and under its former one."""
        entries: dict[str, list[os.DirEntry[str]]] = {}
        try:
            for entry in os.scandir(directory):
                for name in {entry.name, former_name(entry.name)}:
                    entries.setdefault(name, []).append(entry)
        except PermissionError:
            found.unlistable.add(directory)
        except OSError as error:
            if error.errno not in (*NOTHING_THERE, errno.ENAMETOOLONG):
                raise
        return entries

    for top, path in renamable.hidden:
        *above, name = path.split("/")
        places = [top]
        for each in above:
            entries = (entry for place in places for entry in listing(place).get(each, ()))
            places = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        paths = {entry.path for place in places for entry in listing(place).get(name, ())}
        paths.update(filter(_can_exist, (f"{place}/{name}" for place in places)))  # It may come.
        found.renamed.update(paths - {f"{top}/{path}", *renamable.grants})
    return found


def _can_exist(path: str) -> bool:
    """A command chooses where a secret link leads."""
    try:
        os.lstat(path)
    except OSError as error:
        return error.errno != errno.ENAMETOOLONG
    return True
