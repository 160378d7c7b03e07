"""The hooks, ignore files and attributes files of a checkout that a jail may lack.

Git passes over a missing one in silence. It would then commit what the host's git rejects, or clean
away what that ignores. `owner.refusals` stops the commands that would.
"""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from jail.features.git.storage.layout import Place
from jail.plan.host import Host, Resolved
from jail.plan.rules import within
from jail.protocol.spec import GIT_FILES

REFUSALS = f"{GIT_FILES}/refusals"  # The jail's settings include it.
# The commands whose result depends on each.
HOOKS = {
    "pre-commit": "commit",
    "prepare-commit-msg": "commit merge",
    "commit-msg": "commit merge",
    "post-commit": "commit",
    "pre-merge-commit": "merge",
    "post-merge": "merge",
    "pre-rebase": "rebase",
    "post-checkout": "checkout",
    "pre-push": "push",
}
FILES = {"core.excludesfile": "add clean", "core.attributesfile": "add commit"}
HOOKS_PATH = "core.hookspath"
ABSOLUTE = ("/", "~", "%")  # How a setting's path starts, unless it is relative.
_IN_INFO = {"info/exclude": "core.excludesfile", "info/attributes": "core.attributesfile"}
_COPIED = r".*/(hooks(/.*)?|info/exclude|info/attributes)"  # What a private repository has.


class Needed(NamedTuple):
    name: str  # Of a hook, or a key of `FILES`.
    start: str  # The host's directory from which `written` leads, if that is relative.
    written: str  # As the jail's git has it.
    on_host: Resolved
    is_left_out: bool = False  # It lies in a git directory, where no grant would show it.


class NeededEverywhere(list[Needed]):
    """Those that the user's global settings name."""


def of_checkout(place: Place, work_tree: str, values: Mapping[str, str]) -> list[Needed]:
    """`place` is the repository's. The plan sees to the absolute paths in global settings."""
    everywhere = {
        key: value for key, value in place.setup.everywhere if key in (*FILES, HOOKS_PATH)
    }
    named = {key: value for key, value in everywhere.items() if not value.startswith(ABSOLUTE)}
    named.pop("core.excludesfile", None)  # Its copy takes its place.
    named |= values
    paths = [(key, work_tree, named[key]) for key in FILES if named.get(key)]
    if directory := named.get(HOOKS_PATH):
        paths += ((name, work_tree, f"{directory}/{name}") for name in HOOKS)
    in_git_dir = dict(_IN_INFO)
    if HOOKS_PATH not in everywhere | named:
        in_git_dir |= {f"hooks/{name}": name for name in HOOKS}
    names = {*in_git_dir, *map(os.path.dirname, in_git_dir)}
    if any(os.path.islink(f"{place.path}/{name}") for name in names):
        paths += ((name, place.path, path) for path, name in in_git_dir.items())
    return _uncertain(place, paths) if paths else []


def _uncertain(place: Place, paths: list[tuple[str, str, str]]) -> list[Needed]:
    """A plain relative path leads to the same file in the jail, unless the user has hidden it."""
    host, needed = Host(), []
    for name, start, written in paths:
        found = host.resolve(os.path.join(start, os.path.expanduser(written)))
        way = [found.path, *(link for link, _ in found.links)]
        in_git = [p for p in way if within(p, place.root) or ".git" in p.split("/")]
        is_left_out = not all(re.fullmatch(_COPIED, path, re.DOTALL) for path in in_git)
        is_plain = (
            not found.links and not written.startswith(ABSOLUTE) and within(found.path, start)
        )
        if _is_there(name, found, place, in_git) and (is_left_out or not is_plain):
            needed.append(Needed(name, start, written, found, is_left_out))
    return needed


def _is_there(name: str, found: Resolved, place: Place, in_git: list[str]) -> bool:
    """Behind a link that a command could plant, the answer must not depend on the host's files."""
    if name in HOOKS:
        return found.is_program
    links = (link for link, _ in found.links if link not in in_git)
    return found.is_file or any(map(place.setup.may_write, links))
