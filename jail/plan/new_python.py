"""Starting another interpreter on jail's code, with nothing that a jail could have planted."""

import os
import re
import sys
from collections.abc import Iterable

from jail.plan import programs

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_NEEDED = ("psutil", "prctl", "_prctl", "pyseccomp")


def command(module: str, call: str, libraries: tuple[str, ...] = ()) -> list[str]:
    """A command line that makes `call` in `module`, free of the caller's import path."""
    roots = import_roots(_NEEDED + libraries)
    options = ["-I", "-S", "-W", "ignore", "-X", f"utf8={sys.flags.utf8_mode}"]
    if sys.dont_write_bytecode:
        options.append("-B")
    path = list(dict.fromkeys(reversed(roots)))
    code = f"import sys; sys.path += {path!a}; import {module}; {module}.{call}"
    return [sys.executable, *options, "-c", code]


def is_package_directory(path: str) -> bool:
    return os.path.basename(path) in ("site-packages", "dist-packages")


def import_roots(dependencies: Iterable[str]) -> list[str]:
    """Where jail and each dependency are installed, for a new interpreter to import them from.

    A script's directory comes first on its path, so a jail could plant `psutil.py` there.
    """
    from importlib.machinery import PathFinder
    from importlib.util import find_spec

    draft = programs.outside_a_plan()
    entries = (entry for entry in sys.path if os.path.isabs(entry))
    search = [
        entry
        for entry in entries
        if is_package_directory(entry) or draft.is_trusted(draft.host.resolve(entry))
    ]
    roots = [os.path.dirname(PACKAGE)]
    for name in dependencies:
        if spec := PathFinder.find_spec(name, search) or find_spec(name):
            origin = os.path.abspath(spec.origin or "/")
            roots.append(os.path.dirname(origin.removesuffix("/__init__.py")))
    return roots


def library_path() -> str:
    """LD_LIBRARY_PATH without what a jail could write, unless the interpreter needs it to start."""
    entries = [e for e in re.split("[:;]", os.environ.get("LD_LIBRARY_PATH", "")) if e[:1] == "/"]
    if not entries:
        return ""
    draft = programs.outside_a_plan()
    with open("/proc/self/maps", "rb") as maps:
        loaded = os.fsdecode(maps.read())
    resolved = ((entry, draft.host.resolve(entry)) for entry in entries)
    return ":".join(
        entry
        for entry, found in resolved
        if draft.is_trusted(found) or f" {found.path}/libpython" in loaded
    )
