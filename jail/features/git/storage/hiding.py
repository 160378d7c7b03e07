"""Which of the host's files must not reach a jail's copy, though no cover may be on them yet."""

import functools
import os
from typing import TYPE_CHECKING

from jail.features.git.storage.running import Git
from jail.features.git.storage.settings import Listed
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.sparse import shapes_checkout
from jail.plan.rules import Access, deepest
from jail.policy import patterns
from jail.policy.set_aside import SUFFIX, UnderAnyName
from jail.protocol.spec import COVER_NOTE

if TYPE_CHECKING:
    from jail.features.covers.matching import Search

_LARGEST_COVER = 1 << 20
_under_any_name = functools.lru_cache(maxsize=1)(UnderAnyName)


def is_hidden(given: Setup, path: str, *, is_dir: bool = False) -> bool:
    if path in given.hidden or (SUFFIX in path and path in _under_any_name(tuple(given.hidden))):
        return True
    placed = tuple(map(tuple, given.hide_patterns))
    return bool(placed) and _search(placed, tuple(given.writable)).hides(path, is_dir)


def shown_settings(given: Setup, listed: list[Listed]) -> list[Listed]:
    """Less those in hidden files, but for what git needs to work on the repository at all."""
    files = {row.file for row in listed} if given.hidden_settings else ()
    hidden = {file for file in files if deepest(given.hidden_settings, os.path.realpath(file))}
    return [row for row in listed if row.file not in hidden or shapes_checkout(row.setting[0])]


def is_cover(git: Git, blob: str) -> bool:
    """Whether it is what a command reads in place of a hidden file."""
    size = git.attempt("cat-file", "-s", blob)
    if size is None or int(size) > _LARGEST_COVER:
        return False
    return git.text("cat-file", "blob", blob)[: len(COVER_NOTE)] in ("", COVER_NOTE)


@functools.lru_cache(maxsize=16)
def _search(placed: tuple[tuple[str, str], ...], grants: tuple[str, ...]) -> "Search":
    from jail.features.covers.matching import PlacedPattern, Search

    entries = [
        PlacedPattern(each, Access.HIDE, patterns.parse(each), base) for each, base in placed
    ]
    return Search(entries, dict.fromkeys(grants, True), set(), set())
