"""Patterns in jail's own tables of paths."""

import fnmatch

from jail.plan.host import Host

_MOST_NAMES = 1 << 14


def existing(host: Host, top: str, pattern: str) -> list[str]:
    """The paths below `top` that match `pattern`, in which `*` stands for any part of one name."""
    paths = [top]
    for part in pattern.split("/"):
        if "*" in part:
            names = ((path, _matching(host.names(path, _MOST_NAMES), part)) for path in paths)
            paths = [f"{path}/{name}" for path, found in names for name in found]
        else:
            paths = [f"{path}/{part}" for path in paths if host.resolve(f"{path}/{part}").mode]
    return paths


def _matching(names: list[str], pattern: str) -> list[str]:
    """Most patterns end at the first step, which spares compiling them."""
    start, _, rest = pattern.partition("*")
    names = [name for name in names if name.startswith(start)]
    return fnmatch.filter(names, pattern) if names and rest else names
