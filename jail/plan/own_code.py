"""The code that jail itself runs on the host, and whether a jail can change it.

That earns a warning, not a read-only mount: the code is usually in the project's own virtual
environment, where the user wants `pip install` to work.
"""

import contextlib
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator

from jail import places
from jail.plan import programs, untrusted
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rule, decide, within

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def is_package_directory(path: str) -> bool:
    return os.path.basename(path) in ("site-packages", "dist-packages")


def paths() -> list[str]:
    """The package, its profiles, its interpreter, its dependencies and the `jail` script."""
    found = [_PACKAGE, places.shipped_profiles(), sys.prefix, sys.executable]
    found += [os.path.dirname(os.__file__), *filter(is_package_directory, sys.path)]
    found += (script for script in sys.argv[:1] if os.path.basename(script) == "jail")
    return [os.path.abspath(path) for path in found if path]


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
    roots = [os.path.dirname(_PACKAGE)]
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


def warnings(plan: Plan, by_origin: dict[str, Rule]) -> list[str]:
    record = untrusted.Record(plan.host)
    return [*_of_search_paths(plan, by_origin, record), *_of_installation(plan, by_origin, record)]


def _of_search_paths(
    plan: Plan, by_origin: dict[str, Rule], record: untrusted.Record
) -> Iterator[str]:
    """Python loads from these before any code of jail's runs, so all that jail can do is tell."""
    for variable in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        value = plan.host.variable(variable)
        for entry in value.split(":") if value else ():
            with contextlib.suppress(FileNotFoundError):  # The current directory is gone.
                path = plan.host.resolve(os.path.abspath(entry)).path
                rule = decide(by_origin, path)
                if (rule and rule.access == Access.WRITE) or record.tree_of(path):
                    yield (
                        f"{variable} makes jail load code from {path}, which jailed code can have "
                        f"written; unset it, and give it to the command with --env {variable}=..."
                    )
                    break


def _of_installation(plan: Plan, by_origin: dict[str, Rule], record: untrusted.Record) -> list[str]:
    host = plan.host
    names = set()
    for found in map(host.resolve, paths()):
        if found.mode:
            names |= {found.path, *(link for link, _ in found.links)}
    writable, earlier = list[str](), dict[str, str]()
    for name in sorted(names):
        rule = decide(by_origin, name)
        if rule and rule.access == Access.WRITE:
            writable.append(name)
        elif within(name, plan.workspace) and plan.profile.workspace_mode in ("write", "stage"):
            continue  # The user has protected it, as the warning asks.
        elif tree := record.tree_of(name):
            earlier.setdefault(tree, name)
    said = [
        f"jail's own code is in {name}, and {untrusted.reason(tree)}"
        for tree, name in earlier.items()
    ]
    if writable:
        tops = untrusted.outermost(os.path.dirname(p) if os.path.islink(p) else p for p in writable)
        options = " ".join(f"--read {shlex.quote(top)}" for top in tops)
        said.append(
            "the command can change jail's own code, which later runs on the host; "
            f"install jail elsewhere, or protect it with {options}"
        )
    return said
