"""Which changes `jail diff` sums up in a line: git's own files, and those that git ignores.

Only the host's ignore files count, so a jail cannot hide a change by editing one in its stage.
"""

import collections
import stat
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jail.features.git.storage import hosts_own
from jail.features.git.storage.running import GitError
from jail.features.stage.api.choice import by_path
from jail.features.stage.storage import old_git
from jail.features.stage.storage.changes import Change, Comparison
from jail.features.stage.storage.contents import Contents
from jail.plan.rules import ancestors
from jail.text import printable

_MOST_NAMES = 8


class Folded(NamedTuple):
    shown: list[Change]
    lines: list[str]


def fold(changes: list[Change], contents: Contents, named: Sequence[str]) -> Folded:
    """A path in `named` is unfolded if nothing in it would be shown otherwise."""
    if contents.files is None:
        return Folded(changes, [])
    files = (change for change in changes if change not in contents.items)
    harmless = [c for c in files if not (c.executed or c.conflict or c.kind == "special")]
    internal = {c: f"{top}/" for c in harmless if (top := old_git.repository_of(c.path))}
    outside = [c for c in harmless if ".git" not in c.path.split("/")]
    recorded = contents.review.recorded_paths() if contents.review else {}
    ignored = _ignored(outside, contents.files, recorded)
    for below in by_path(changes, named).values():
        if all(change in internal or change in ignored for change in below):
            for change in below:
                internal.pop(change, None)
                ignored.pop(change, None)
    shown = [c for c in changes if c not in internal and c not in ignored]
    return Folded(shown, [*_line("git's own files", internal), *_line("ignored by git", ignored)])


def _line(what: str, places: dict[Change, str]) -> Iterator[str]:
    if not places:
        return
    counts = collections.Counter(places.values())
    names = [f"{place} ({count})" for place, count in counts.most_common(_MOST_NAMES)]
    if len(counts) > _MOST_NAMES:
        names.append(f"and {len(counts) - _MOST_NAMES} more")
    files = (c for c in places if c.kind == "file" and c.action != "deleted")
    runnable = sum(1 for c in files if c.mode & 0o111 and not c.path.endswith(".sample"))
    note = f"; {runnable} with an execute bit" if runnable else ""
    yield printable(f"folded  {what}: {', '.join(names)}{note}; --all shows them")


def _ignored(
    changes: list[Change], trees: Comparison, recorded: Collection[str]
) -> dict[Change, str]:
    """The untracked ones that git ignores, each with the outermost ignored path that holds it."""
    git = hosts_own.git_in(trees.hosts_setup, trees.host.top) if changes else None
    # An index among the stage's files is not read, so any path may be in it.
    if git is None or trees.staged.stat(".git/index"):
        return {}
    tracked = {*recorded, *(git.attempt("ls-files", "-z") or "").split("\0")}
    directories = {above for change in changes for above in ancestors(change.path)}
    # Another repository has an index of its own, and git refuses a path that leads through a link.
    foreign = {d for d in directories if trees.host.stat(f"{d}/.git") or _is_link(trees, d)}
    spellings = {
        change: [f"{above}/" for above in reversed([*ancestors(change.path)])]
        + [f"{change.path}/" if change.kind == "directory" else change.path]
        for change in changes
        if change.path not in tracked
        and foreign.isdisjoint((change.path, *ancestors(change.path)))
        and not (change.kind == "directory" and _is_link(trees, change.path))
    }
    try:
        matched = git.ignored({name for names in spellings.values() for name in names})
    except GitError:
        return {}
    return {
        change: next(name for name in names if name in matched)
        for change, names in spellings.items()
        if names[-1] in matched
    }


def _is_link(trees: Comparison, path: str) -> bool:
    found = trees.host.stat(path)
    return found is not None and stat.S_ISLNK(found.st_mode)
