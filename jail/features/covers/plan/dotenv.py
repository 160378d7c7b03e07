"""`files.hide_dotenv`: the workspace's `.env` files at any depth, except those that git has.

The search runs at launch only. Covering each new match, as `files.hide` does, would empty the
files that a checkout, a clone or a test suite has just written.
"""

import collections
import contextlib
import os
import shlex
from collections.abc import Iterator

from jail.errors import SetupError
from jail.features.covers.plan.matches import Dependencies
from jail.features.git.plan import index as git_index
from jail.features.git.plan.planning import Found
from jail.plan.draft import Draft
from jail.plan.planner import JailDraft
from jail.plan.rules import Access, Rank, within
from jail.text import printable

MAX_ENTRIES = 2_000_000
MAX_FILES = 1024
_MAX_SIZE = 1 << 16  # Of a file that is compared with git's copy.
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
    tracked = dict(_tracked(draft, git, paths)) if (git := draft.facts.get(Found)) else {}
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


def _tracked(draft: Draft, git: Found, paths: set[str]) -> Iterator[tuple[str, bool]]:
    """Each of `paths` that an index has, and whether the file holds just what the index does."""
    for repository in git.repositories:
        top, index = repository.work_tree, git.indexes.get(repository.git_dir)
        if top is None or index is None:
            continue
        names = [path[len(top) + 1 :] for path in paths if within(path, top)]
        for name, entries in index.at_or_below(names).items():
            if entries:
                content = draft.host.read(f"{top}/{name}", _MAX_SIZE)
                is_same = git_index.blob_id(content, repository.hash_name) == entries[0].object_id
                yield f"{top}/{name}", is_same and len(content) < _MAX_SIZE


def _search(draft: Draft) -> list[str]:
    """The regular files called `.env` or `.env.*`. It follows no link."""
    hidden = {rule.path for rule in draft.rules if rule.access == Access.HIDE}
    dependencies, sizes = Dependencies(draft.host), collections.Counter[str]()
    files: list[str] = []
    pending, seen = [draft.workspace], 0
    while pending:
        directory = pending.pop()
        if directory in hidden:
            continue
        before = seen
        for name, is_dir in _entries(draft, directory, dependencies):
            seen += 1
            if is_dir and name not in _NOT_SEARCHED:
                pending.append(f"{directory}/{name}")
            elif name == ".env" or name.startswith(".env."):
                found = draft.host.resolve(f"{directory}/{name}")
                if found.is_file and not found.links:
                    files.append(found.path)
            if seen > MAX_ENTRIES or len(files) > MAX_FILES:
                break
        sizes[_branch(draft, directory)] += seen - before
        if seen > MAX_ENTRIES:
            raise _cannot_finish(draft, f"over {MAX_ENTRIES} entries", sizes.most_common(1)[0][0])
        if len(files) > MAX_FILES:
            branches = collections.Counter(_branch(draft, os.path.dirname(path)) for path in files)
            raise _cannot_finish(draft, f"over {MAX_FILES} matches", branches.most_common(1)[0][0])
    return files


def _entries(
    draft: Draft, directory: str, dependencies: Dependencies
) -> Iterator[tuple[str, bool]]:
    try:
        dependencies.add(directory)
        with contextlib.closing(draft.host.machine.entries(directory, enter=True)) as entries:
            yield from entries
    except (FileNotFoundError, NotADirectoryError):
        return
    except PermissionError:  # As a container's data directory is. After `chmod 0`, it is a trick.
        draft.restrict(directory, Access.HIDE, f"{_WHY} cannot search it", Rank.SAFEGUARD)
    except OSError as error:
        raise _cannot_finish(draft, str(error.strerror), _branch(draft, directory)) from None


def _branch(draft: Draft, directory: str) -> str:
    """The directory at the top of the workspace that `directory` is in."""
    return "/".join(directory.split("/")[: draft.workspace.count("/") + 2])


def _cannot_finish(draft: Draft, problem: str, directory: str) -> SetupError:
    fix = f"set {_WHY} = false in a profile"
    if directory != draft.workspace:
        fix = f"add --hide {shlex.quote(directory)}, or {fix}"
    return SetupError(printable(f"cannot search the workspace for .env files ({problem}); {fix}"))
