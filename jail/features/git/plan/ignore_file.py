"""The jail's global ignore file. It names the hidden files, so that `git add -A` skips them."""

import re
from collections.abc import Callable, Iterable

from jail.plan.rules import ancestors, within

PATH = "/etc/gitignore"


def lines(hidden: Iterable[str], workspace: str, exists: Callable[[str], bool]) -> list[str]:
    """For the host's paths in the workspace, each from the top of its work tree."""
    names = set()
    for path in (path for path in hidden if within(path, workspace)):
        top = next((each for each in ancestors(path) if exists(f"{each}/.git")), workspace)
        names.add(path[len(top) + 1 :])
    return [f"\n/{_literal(name)}\n" for name in sorted(names)]


def _literal(name: str) -> str:
    return re.sub(r"[^\w./-]", lambda match: "?" if match[0] == "\n" else f"\\{match[0]}", name)
