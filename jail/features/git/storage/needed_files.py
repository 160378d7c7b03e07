"""The hooks, ignore files and attributes files of a checkout that a jail may lack.

Git passes over a missing one in silence. It would then commit what the host's git rejects, or clean
away what that ignores. `owner.refusals` stops the commands that would.
"""

import os
import re
from typing import NamedTuple

from jail.features.git.storage import planted
from jail.features.git.storage.layout import Place
from jail.features.git.storage.refusing import COMMITTING
from jail.plan.host import Host, Resolved
from jail.plan.rules import within
from jail.protocol.spec import GIT_FILES

REFUSALS = f"{GIT_FILES}/refusals"  # The jail's settings include it.
# The commands whose result depends on each.
HOOKS = {
    "pre-commit": "commit",
    "prepare-commit-msg": COMMITTING,
    "commit-msg": "commit merge",
    "post-commit": COMMITTING,
    "post-rewrite": "commit rebase",
    "pre-merge-commit": "merge",
    "post-merge": "merge",
    "pre-rebase": "rebase",
    "post-checkout": "checkout worktree",
    "pre-push": "push",
    **dict.fromkeys(("applypatch-msg", "pre-applypatch", "post-applypatch"), "am"),
    "reference-transaction": "any",
}


class File(NamedTuple):
    what: str
    in_git_dir: str  # The file that git reads besides the one that the setting names.
    commands: str


FILES = {
    "core.excludesfile": File("an ignore file", "info/exclude", "add clean stash status commit"),
    "core.attributesfile": File("an attributes file", "info/attributes", "any"),
}
HOOKS_PATH = "core.hookspath"
ABSOLUTE = ("/", "~", "%")  # How a setting's path starts, unless it is relative.
_COPIED = r".*/(hooks(/.*)?|info/exclude|info/attributes)"  # What a private repository has.


class Needed(NamedTuple):
    name: str  # Of a hook, or a key of `FILES`.
    start: str  # The host's directory from which `written` leads, if that is relative.
    written: str  # As the jail's git has it.
    on_host: Resolved
    is_left_out: bool = False  # It lies in a git directory, where no grant would show it.


class NeededEverywhere(dict[str, list[Needed]]):
    """Those that the user's global settings name, by the file that is to have their refusals."""


def of_checkout(place: Place, work_tree: str, own: dict[str, str]) -> list[Needed]:
    """`place` is the repository's, and `own` has the settings that do not hold everywhere."""
    everywhere = dict(place.setup.everywhere)
    in_git_dir = {file.in_git_dir: key for key, file in FILES.items()}
    if HOOKS_PATH not in everywhere | own:
        in_git_dir |= {f"hooks/{name}": name for name in HOOKS}
    # The plan has seen to global settings with an absolute path, and has copied the ignore file.
    relative = (key for key in everywhere if not everywhere[key].startswith(ABSOLUTE))
    named = {key: everywhere[key] for key in relative if key != "core.excludesfile"} | own
    paths = [(key, work_tree, named[key]) for key in FILES if named.get(key)]
    if directory := named.get(HOOKS_PATH):
        paths += ((name, work_tree, f"{directory}/{name}") for name in HOOKS)
    # The private repository has what is in the git directory, but not what a link there leads to.
    on_the_way = {*in_git_dir, *map(os.path.dirname, in_git_dir)}
    if any(os.path.islink(f"{place.path}/{name}") for name in on_the_way):
        paths += ((name, place.path, path) for path, name in in_git_dir.items())
    return _uncertain(place, paths) if paths else []


def home_of_hooks(directory: str) -> str:
    """Husky's hooks in `_` run the scripts one level up, and succeed if those are missing."""
    return (
        os.path.dirname(directory) if directory.endswith(("/.husky/_", "/husky/_")) else directory
    )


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
        if _is_there(name, found, place) and (is_left_out or not is_plain):
            needed.append(Needed(name, start, written, found, is_left_out))
    return needed


def _is_there(name: str, found: Resolved, place: Place) -> bool:
    """Behind a link that a command could plant, the answer must not depend on the host's files."""
    if name in HOOKS:
        return found.is_program
    links = (link for link, _ in found.links if planted.is_exposed(link))
    return found.is_file or any(map(place.setup.may_write, links))
