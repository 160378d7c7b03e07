"""`files.hide_dotenv`: the workspace's `.env` files at any depth, except those that git has.

The search runs at launch only. Covering each new match, as `files.hide` does, would empty the
files that a checkout, a clone or a test suite has just written.
"""

import collections
import os
import shlex

from jail.errors import SetupError
from jail.features.covers.plan.matches import Dependencies
from jail.plan.draft import Draft
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, Rank
from jail.plan.walk import Walk
from jail.text import printable

MAX_FILES = 1024
_WHY = "files.hide_dotenv"
_TEMPLATES = {"example", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema"}
# By name alone: a jail could plant a marker such as pyvenv.cfg beside a secret.
_NOT_SEARCHED = {".git", "node_modules", "site-packages", "__pycache__"}
_LIKELY_NEXT = (".env", ".env.local")


def add(draft: JailDraft) -> None:
    files = _search(draft)
    directories = {draft.workspace, *map(os.path.dirname, files)}
    likely = {f"{directory}/{name}" for directory in directories for name in _LIKELY_NEXT}
    paths = {path for path in files if _TEMPLATES.isdisjoint(os.path.basename(path).split("."))}
    paths |= {path for path in likely if not draft.host.exists(path)}
    paths.discard(f"{draft.workspace}/.env")  # Every profile hides that one.
    tracked = draft.tracked(paths)
    for path in sorted(paths):
        # A jail can put any name into the index, so only matching content proves a file public.
        if path in tracked and (tracked[path] or not draft.host.exists(path)):
            continue
        draft.restrict(path, Access.BLANK, _WHY, Rank.SAFEGUARD)
        if path in tracked and not _is_granted(draft, path):
            draft.warnings.append(
                f"{path} differs from git's copy and may hold a secret, so it reads as empty; "
                f"to work on it, add --write {shlex.quote(path)}"
            )


def _is_granted(draft: Draft, path: str) -> bool:
    return any(rule.path == path and rule.rank > Rank.SAFEGUARD for rule in draft.rules_in_place)


def _search(draft: Draft) -> list[str]:
    """The regular files called `.env` or `.env.*`. It follows no link."""
    walk, dependencies = Walk([draft.workspace], draft.host.machine), Dependencies(draft.host)
    hidden = {rule.path for rule in draft.rules if rule.access == Access.HIDE}
    walk.load(draft.host.state_dir)
    searched, pending = set(), [draft.workspace]
    for directory in pending:
        if directory not in hidden:
            searched.add(directory)
            dependencies.add(directory)  # First, so that what comes meanwhile makes the plan stale.
            walk.refresh([directory])
            below = walk.directories.get(directory, (0, ()))[1]
            pending += (path for path in below if os.path.basename(path) not in _NOT_SEARCHED)
    for directory in searched & walk.unsearchable:  # A container's data, or a trick with `chmod`.
        draft.restrict(directory, Access.HIDE, f"{_WHY} cannot search it", Rank.SAFEGUARD)
    named = (path for path in walk.dotenv_files if os.path.dirname(path) in searched)
    files = [
        found.path for found in map(draft.host.resolve, named) if found.is_file and not found.links
    ]
    if len(files) > MAX_FILES:
        branches = collections.Counter(_branch(draft, os.path.dirname(path)) for path in files)
        raise _cannot_finish(draft, f"over {MAX_FILES} matches", branches.most_common(1)[0][0])
    return files


def _branch(draft: Draft, directory: str) -> str:
    """The directory at the top of the workspace that `directory` is in."""
    return "/".join(directory.split("/")[: draft.workspace.count("/") + 2])


def _cannot_finish(draft: Draft, problem: str, directory: str) -> SetupError:
    fix = f"set {_WHY} = false in a profile"
    if directory != draft.workspace:
        fix = f"add --hide {shlex.quote(directory)}, or {fix}"
    return SetupError(printable(f"cannot search the workspace for .env files ({problem}); {fix}"))
