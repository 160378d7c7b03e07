"""The code that jail itself runs on the host, and whether a jail can change it.

That earns a warning, not a read-only mount: the code is usually in the project's own virtual
environment, where the user wants `pip install` to work.
"""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator

from jail import places
from jail.plan import untrusted
from jail.plan.new_python import PACKAGE, is_package_directory
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rule, decide, within


def paths() -> list[str]:
    """The package, its profiles, its interpreter, its dependencies and the `jail` script."""
    found = [PACKAGE, places.shipped_profiles(), sys.prefix, sys.executable]
    found += [os.path.dirname(os.__file__), *filter(is_package_directory, sys.path)]
    found += (script for script in sys.argv[:1] if os.path.basename(script) == "jail")
    return [os.path.abspath(path) for path in found if path]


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
