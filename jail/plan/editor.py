"""The editor that the caller has chosen."""

import os
import shlex
from collections.abc import Iterator

from jail.plan.host import Host

VARIABLES = ("EDITOR", "VISUAL", "GIT_EDITOR")


def chosen(host: Host) -> Iterator[tuple[str, str, str]]:
    """Each variable that starts with a program of the host's, its value, and that program's path.

    The jail may lack the program. Then it fails by name, and no other editor opens in its place.
    """
    for name in VARIABLES:
        value = host.variable(name) or ""
        try:
            word = shlex.split(value)[0]
        except (ValueError, IndexError):
            continue
        word = host.home + word[1:] if word.startswith("~/") else word
        paths = (os.path.join(directory, word) for directory in host.search_path())
        if program := next((path for path in paths if host.resolve(path).is_program), None):
            yield name, value, program
