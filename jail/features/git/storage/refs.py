"""Refs and stashes: reading them, and changing them only from the value that was read."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping

from jail.features.git.storage.running import Git, GitError

Refs = dict[str, str]  # An object id, or "ref: " and the name of another ref.
OBJECT_ID = r"(?:[0-9a-f]{64}|[0-9a-f]{40})"
SPECIAL = ("HEAD", "ORIG_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "REBASE_HEAD", "AUTO_MERGE")
_NAME = r"[^\x00-\x20\x7f]{1,1000}"
_CROSSES = rf"refs/(heads|tags|remotes|notes|rewritten|bisect)/{_NAME}"
WORK = ("refs/heads/", "refs/tags/", "refs/notes/")  # The others can be fetched again.
MOVING = "checkout: moving from"  # `git switch -` finds the last branch by these words.
_DELETED = "refs/jail/deleted"
DROPPED_STASHES = f"{_DELETED}/??????????.??????/stash/*"  # A glob: see `keep_deleted`.
_KEPT_SECONDS = 30 * 86400


def read(git: Git, *, shared: bool) -> Refs:
    """Those of one work tree, and with `shared` those of the whole repository."""
    patterns = ["refs/"] if shared else ["refs/rewritten/", "refs/bisect/"]
    listed = git.text("for-each-ref", "--format=%(refname) %(objectname) %(symref)", *patterns)
    refs = {}
    for name, value, target in (line.split(" ") for line in listed.split("\n")[:-1]):
        if not name.startswith("refs/jail/"):
            refs[name] = f"ref: {target}" if target else value
    found = git.text("cat-file", "--batch-check=%(objectname)", input="\n".join(SPECIAL))
    refs |= {n: v for n, v in zip(SPECIAL, found.split("\n"), strict=False) if is_object(v)}
    if branch := git.attempt("symbolic-ref", "-q", "HEAD"):
        refs["HEAD"] = f"ref: {branch[:-1]}"
    return refs


def is_object(value: str | None) -> bool:
    return bool(value and re.fullmatch(OBJECT_ID, value))


def short(value: str | None) -> str:
    """For a person."""
    return value[:12] if value and is_object(value) else target(value) or "nothing"


def target(value: str | None) -> str:
    """The ref or object that a ref leads to."""
    return (value or "").removeprefix("ref: ")


def branch_name(ref: str) -> str:
    """Any other kind of ref keeps its whole name."""
    return ref.removeprefix("refs/heads/")


def may_cross(name: str, value: str | None) -> bool:
    if name == "HEAD":
        return is_object(value) or bool(re.fullmatch(f"ref: refs/heads/{_NAME}", value or ""))
    if name not in SPECIAL and not re.fullmatch(_CROSSES, name):
        return False
    is_remote_head = name.startswith("refs/remotes/") and re.fullmatch(
        f"ref: refs/remotes/{_NAME}", value or ""
    )
    return value is None or is_object(value) or bool(is_remote_head)


def change(
    git: Git, before: Mapping[str, str], changes: Mapping[str, str | None], why: str
) -> Iterator[tuple[str, GitError]]:
    """Yields those that could not be changed. Deletions go first, to make room for new names."""
    links = {name: target(v) for name, v in changes.items() if v and not is_object(v)}
    for is_deletion in (True, False):
        orders = {
            name: _order(name, before.get(name), value)
            for name, value in changes.items()
            if name not in links and (value is None) == is_deletion
        }
        command = ("update-ref", "--stdin", "-z", "-m", why, "--create-reflog")
        if orders and git.attempt(*command, input="".join(orders.values())) is None:
            for name, order in orders.items():
                try:
                    git.text(*command, input=order)
                except GitError as error:
                    yield name, error
    for name, ref in links.items():
        try:
            git("symbolic-ref", "-m", _moving(name, before.get(name, ""), ref, why), name, ref)
        except GitError as error:
            yield name, error


def _moving(name: str, old: str, ref: str, why: str) -> str:
    source, new = branch_name(target(old)), branch_name(ref)
    return f"{MOVING} {source} to {new}" if name == "HEAD" and old else why


def _order(name: str, old: str | None, new: str | None) -> str:
    expected = old if is_object(old) else "0" * len(new or "") if old is None else ""
    if new is None:
        return f"option no-deref\0delete {name}\0{expected}\0"
    return f"option no-deref\0update {name}\0{new}\0{expected}\0"


def keep_deleted(git: Git, deleted: Mapping[str, str]) -> None:
    """A deleted ref loses its reflog, so what only those had gets a name of ours for 30 days."""
    now = time.time()
    listed = git.text("for-each-ref", "--format=%(refname)", f"{_DELETED}/").split("\n")[:-1]
    old = (name for name in listed if name.split("/")[3] < f"{now - _KEPT_SECONDS:.6f}")
    orders = [f"delete {name}\0\0" for name in old]
    orders += (
        f"update {_DELETED}/{now:.6f}/{n.removeprefix('refs/')}\0{v}\0\0"
        for n, v in deleted.items()
    )
    orders += (
        f"update {_DELETED}/{now:.6f}/earlier/{c}\0{c}\0\0" for c in _only_logged(git, deleted)
    )
    git.text("update-ref", "--stdin", "-z", input="".join(orders))


def _only_logged(git: Git, names: Iterable[str]) -> set[str]:
    """The commits in these refs' reflogs that no ref leads to."""
    logged = git.attempt("rev-list", "-g", "--stdin", input="".join(f"{n}\n" for n in names))
    lost = logged and git.attempt("rev-list", "--stdin", "--not", "--all", input=logged)
    return {*(logged or "").split()} & {*(lost or "").split()}


def spare_name(name: str, value: str) -> str | None:
    """Where the jail's value goes when the host's stays. None if it is no work of the jail's."""
    if name == "HEAD":
        return f"refs/heads/jail-{value[:8]}"
    return f"{name}-jail-{value[:8]}" if name.startswith(WORK) else None


def read_stashes(git: Git) -> dict[str, str]:
    """Each one's message by its commit, the oldest first."""
    if not git.attempt("show-ref", "--verify", "refs/stash"):
        return {}  # `git log` would take a ref such as refs/remotes/refs/stash for it.
    listed = git.attempt("log", "-g", "-z", "--format=%H %gs", "refs/stash", "--") or ""
    entries = (entry.partition(" ") for entry in reversed(listed.split("\0")))
    return {commit: message or "stash" for commit, _, message in entries if is_object(commit)}


def change_stashes(git: Git, changes: Mapping[str, str | None]) -> None:
    for commit, message in changes.items():
        stack = list(reversed(read_stashes(git)))
        if message is not None and commit not in stack:
            git("update-ref", "--create-reflog", "-m", message, "refs/stash", commit)
        elif message is None and stack == [commit]:
            git("update-ref", "-d", "refs/stash", commit)
        elif message is None and commit in stack:
            git(
                "reflog",
                "delete",
                "--updateref",
                "--rewrite",
                f"refs/stash@{{{stack.index(commit)}}}",
            )
