"""Finding hidden paths under the names that jail gives to what it sets aside.

Any jail may have done that, so the names on the host are the only record.
"""

import errno
import functools
import os
from typing import NamedTuple

from jail.errors import SetupError
from jail.features.covers.plan.planning import RenamablePaths
from jail.linux.mounts import NOTHING_THERE
from jail.plan.plan import Plan
from jail.plan.rules import Access, within
from jail.policy.set_aside import SUFFIX, former_name
from jail.text import printable


class Found(NamedTuple):
    renamed: set[str]  # Also those that could still come to a renamed directory.
    unlistable: set[str]  # Directories in which more could be.


def to_hide(plan: Plan, *, is_launch: bool) -> Found:
    """With the unlistable directories that must be hidden whole. Raises SetupError for a grant."""
    found = find(plan)
    whole = {
        directory
        for directory in found.unlistable
        if is_launch or SUFFIX in directory or not _is_opened_up(plan, directory)
    }
    if whole:
        whole -= {rule.origin for rule in plan.rules.values() if not rule.visible}
    if grants := whole & plan.facts[RenamablePaths].grants:
        raise SetupError(f"cannot list {printable(min(grants))} to hide files in it; use chmod")
    return Found(found.renamed, whole)


def _is_opened_up(plan: Plan, directory: str) -> bool:
    """Where this jail writes on the host, `BarredDirectories` opens it, and we search it then."""
    if plan.is_staged and within(directory, plan.workspace):
        return False
    written = (rule for rule in plan.rules.values() if rule.access == Access.WRITE)
    return any(rule.origin and within(directory, rule.origin) for rule in written)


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

    def directories(place: str, name: str) -> list[str]:
        """NAME and NAME.held-by-jail, and any of the latter that `mv` has put into those."""
        paths, pending = [], list(listing(place).get(name, ()))
        while pending:
            if (entry := pending.pop()).is_dir(follow_symlinks=False):
                paths.append(entry.path)
                pending += (e for e in listing(entry.path).get(name, ()) if e.name != name)
        return paths

    for top, path in renamable.hidden:
        *above, name = path.split("/")
        places = [top]
        for each in above:
            places = [directory for place in places for directory in directories(place, each)]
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
