"""Finding hidden paths under the names that jail gives to what it sets aside.

Any jail may have done that, so the names on the host are the only record.
"""

import os
from collections.abc import Callable, Iterator

from jail.features.covers.plan.planning import Renamable
from jail.linux.mounts import NOTHING_THERE
from jail.policy.set_aside import SUFFIX, former_name


def to_hide(renamable: list[Renamable], unlistable: Callable[[str], None]) -> set[str]:
    """The new paths, and each directory that could have one but cannot be listed."""
    listed: dict[str, list[str]] = {}
    found = set()

    def set_aside_in(directory: str) -> list[str]:
        if directory not in listed:
            listed[directory] = []
            try:
                listed[directory] = [name for name in os.listdir(directory) if SUFFIX in name]
            except OSError as error:
                if error.errno not in NOTHING_THERE:
                    found.add(directory)
                    unlistable(directory)
        return listed[directory]

    def places(directory: str, names: list[str]) -> Iterator[str]:
        name, *rest = names
        for each in (name, *(new for new in set_aside_in(directory) if former_name(new) == name)):
            path = f"{directory}/{each}"
            if not rest:
                yield path
            elif not os.path.islink(path):
                yield from places(path, rest)

    for top, path in renamable:
        found.update(set(places(top, path.split("/"))) - {f"{top}/{path}"})
    return found
