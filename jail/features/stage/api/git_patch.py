"""Changes as a patch for `git apply`. It is exact, and every line is printable.

Names are quoted as git quotes them, and content that could steer a terminal goes as binary.
"""

import base64
import os
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from jail.errors import StageError
from jail.features.git.storage import hosts_own
from jail.features.git.storage.objects import object_id
from jail.features.stage.api import patch
from jail.features.stage.storage.changes import Change, Comparison
from jail.linux.tree import Tree
from jail.plan.rules import ancestors

_MAX_BYTES = 64 << 20
_BYTES_IN_A_LINE = 52
_LENGTHS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
# What git takes for its own directory, on any filesystem.
_IN_GIT = re.compile(r"(^|[/\\])(\.git|git~1)[. ]*($|[/\\:])", re.IGNORECASE)


class _Side(NamedTuple):
    mode: str
    content: bytes


def _is_refused_by_git(change: Change) -> bool:
    is_modules_link = change.kind == "link" and ".gitmodules" in change.path.lower().split("/")
    return is_modules_link or _IN_GIT.search(change.path) is not None


def caveats(changes: list[Change]) -> Iterator[str]:
    """Where the patch gives another tree than `apply`, because git's format cannot say it."""
    carried = [change for change in changes if not _is_refused_by_git(change)]
    if count := len(changes) - len(carried):
        yield f"the patch lacks {count} changes to git's own files, such as commits"
    filled = {above for c in carried if c.kind != "directory" for above in ancestors(c.path)}
    for change in carried:
        is_empty = change.path not in filled
        if change.kind == "special":
            yield f"the patch lacks the special file {change.path}"
        elif change.kind == "directory" and change.action != "changed" and is_empty:
            yield f"the patch lacks the empty directory {change.path}"
        usual = (0o644, 0o755) if change.kind == "file" else (0o755,)
        is_new_mode = change.action != "deleted" and change.mode != change.old_mode
        if change.kind in ("file", "directory") and is_new_mode:
            is_chmod = change.kind == "directory" and change.action == "changed"
            if is_chmod or change.mode & ~0o020 not in usual:
                yield f"the patch lacks the mode {change.mode:o} of {change.path}"


def lines(changes: list[Change], trees: Comparison) -> Iterator[str]:
    carried = [c for c in changes if c.kind in ("file", "link") and not _is_refused_by_git(c)]
    for change in carried:  # First, so that no half of a patch is printed.
        for tree in (trees.host, trees.staged):
            if (found := tree.stat(change.path)) and found.st_size > _MAX_BYTES:
                raise StageError(
                    f"{change.path} is over 64M, too large for a patch; name the other paths"
                )
    git = hosts_own.git_in(trees.hosts_setup, trees.host.top)
    is_sha256 = git and git.attempt("rev-parse", "--show-object-format") == "sha256\n"
    zeros = "0" * (64 if is_sha256 else 40)
    for change in carried:
        old = new = None
        if change.action != "added":
            old_mode = change.mode if change.old_mode is None else change.old_mode
            old = _side(trees.host, change, old_mode)
        if change.action != "deleted":
            new = _side(trees.staged, change, change.mode)
            new = new._replace(content=trees.merges[change.path]) if change.merged else new
        if old != new:
            yield from _file(change.path, old, new, zeros)


def _side(tree: Tree, change: Change, mode: int) -> _Side:
    if change.kind == "link":
        return _Side("120000", os.fsencode(tree.link(change.path)))
    with tree.open(change.path) as file:
        return _Side("100755" if mode & 0o100 else "100644", file.read(_MAX_BYTES))


def _file(path: str, old: _Side | None, new: _Side | None, zeros: str) -> Iterator[str]:
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield f"diff --git {a} {b}"
    same_mode = ""
    if old and new and old.mode == new.mode:
        same_mode = f" {old.mode}"
    elif old and new:
        yield from (f"old mode {old.mode}", f"new mode {new.mode}")
    elif old:
        yield f"deleted file mode {old.mode}"
    elif new:
        yield f"new file mode {new.mode}"
    if old and new and old.content == new.content:
        return
    yield f"index {_object_id(old, zeros)}..{_object_id(new, zeros)}{same_mode}"
    before, after = old.content if old else b"", new.content if new else b""
    if not (_is_plain_text(before) and _is_plain_text(after)):
        yield from ("GIT binary patch", *_literal(after), *_literal(before))
    elif before != after:
        yield from (f"--- {a if old else '/dev/null'}", f"+++ {b if new else '/dev/null'}")
        yield from patch.hunks(before, after)


def _quoted(name: str) -> str:
    if re.fullmatch(r"[\w./+@=,-]+", name, re.ASCII):
        return name
    plain = set(range(0x20, 0x7F)) - set(b'"\\')
    return '"' + "".join(chr(c) if c in plain else f"\\{c:03o}" for c in os.fsencode(name)) + '"'


def _object_id(side: _Side | None, zeros: str) -> str:
    return object_id(b"blob", side.content, zeros) if side else zeros


def _is_plain_text(content: bytes) -> bool:
    text = os.fsdecode(content)
    return text.encode(errors="replace") == content and re.sub("[\t\n]", "", text).isprintable()


def _literal(content: bytes) -> Iterator[str]:
    yield f"literal {len(content)}"
    packed = zlib.compress(content)
    for start in range(0, len(packed), _BYTES_IN_A_LINE):
        piece = packed[start : start + _BYTES_IN_A_LINE]
        yield _LENGTHS[len(piece) - 1] + base64.b85encode(piece, pad=True).decode()
    yield ""
