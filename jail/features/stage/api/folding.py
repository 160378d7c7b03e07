"""Which changes `jail diff` sums up in a line: git's own files, and those that git ignores.

Only the host's ignore files count, so a jail cannot hide a change by editing one in its stage.
"""

import collections
import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jail.features.stage.api.choice import by_path
from jail.features.stage.storage import git_index
from jail.features.stage.storage.changes import Change, Comparison
from jail.plan import programs
from jail.plan.rules import ancestors
from jail.text import printable

# Anything else in a git directory is shown, or it would be a place to put files unseen.
_GITS_OWN = re.compile(
    r"objects/([0-9a-f]{2}/[0-9a-f]+|pack/pack-[0-9a-f]+\.\w+|info/(packs|commit-graph))"
    r"|(logs/)?(refs/.*|HEAD)|index|packed-refs|(ORIG|FETCH)_HEAD|COMMIT_EDITMSG|AUTO_MERGE"
    r"|description|info/refs|hooks/[\w-]+\.sample"
)
_MOST_NAMES, _MOST_BYTES, _PATIENCE = 8, 1 << 20, 20


class Folded(NamedTuple):
    shown: list[Change]
    lines: list[str]


def fold(changes: list[Change], trees: Comparison, workspace: str, named: Sequence[str]) -> Folded:
    """A path in `named` is unfolded if nothing in it would be shown otherwise."""
    harmless = [c for c in changes if not (c.executed or c.conflict or c.kind == "special")]
    internal = {c: top for c in harmless if (top := _git_directory(c))}
    outside = [c for c in harmless if ".git" not in c.path.split("/")]
    ignored = _ignored(outside, trees, workspace)
    for below in by_path(changes, named).values():
        if all(change in internal or change in ignored for change in below):
            for change in below:
                internal.pop(change, None)
                ignored.pop(change, None)
    shown = [c for c in changes if c not in internal and c not in ignored]
    return Folded(shown, [*_line("git's own files", internal), *_line("ignored by git", ignored)])


def _git_directory(change: Change) -> str | None:
    above, found, name = f"/{change.path}/".partition("/.git/")
    if not found or not name or change.kind == "link":
        return None
    if change.kind == "directory" or _GITS_OWN.fullmatch(name[:-1]):
        return f"{above}/.git/"[1:]
    return None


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


def _ignored(changes: list[Change], trees: Comparison, workspace: str) -> dict[Change, str]:
    """The untracked ones that git ignores, each with the outermost ignored path that holds it."""
    tracked = _tracked(trees) if changes else None
    if tracked is None:
        return {}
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
    matched = _ask_git({name for names in spellings.values() for name in names}, trees, workspace)
    return {
        change: next(name for name in names if name in matched)
        for change, names in spellings.items()
        if names[-1] in matched
    }


def _is_link(trees: Comparison, path: str) -> bool:
    found = trees.host.stat(path)
    return found is not None and stat.S_ISLNK(found.st_mode)


def _tracked(trees: Comparison) -> set[str] | None:
    """What either index lists. None without a repository, or if an index cannot be read."""
    if not trees.host.stat(".git/HEAD"):
        return None
    tracked: set[str] = set()
    for tree in (trees.host, trees.staged):
        if tree.stat(".git/index"):
            entries = git_index.at(tree, ".git/index")
            if entries is None:
                return None
            tracked.update(entries)
    return tracked


def _ask_git(paths: set[str], trees: Comparison, workspace: str) -> set[str]:
    """git gets an empty repository of ours, as a jail may have written the workspace's settings."""
    git = programs.host_program("git")
    if git is None or not paths:
        return set()
    env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
    try:
        with tempfile.TemporaryDirectory(prefix="jail-ignore.") as ours:
            for name in ("objects", "refs", "info"):
                os.mkdir(f"{ours}/{name}")
            with open(f"{ours}/HEAD", "w") as head, open(f"{ours}/info/exclude", "wb") as exclude:
                head.write("ref: refs/heads/main\n")
                exclude.write(trees.host.read(".git/info/exclude", _MOST_BYTES) or b"")
            done = subprocess.run(
                [git, "check-ignore", "--no-index", "--stdin", "-z"],
                input=b"".join(os.fsencode(f"./{path}\0") for path in paths),
                env=env | {"GIT_DIR": ours, "GIT_WORK_TREE": workspace, "GIT_FLUSH": "0"},
                cwd=workspace,
                capture_output=True,
                timeout=_PATIENCE,
            )
    except (OSError, subprocess.TimeoutExpired):  # Then nothing is folded.
        return set()
    if done.returncode != 0:
        return set()
    return {name.removeprefix("./") for name in os.fsdecode(done.stdout).split("\0")}
