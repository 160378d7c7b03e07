"""Telling the user's own history from a jail's. A held file from the former needs no review."""

import os
import re
import stat
from collections.abc import Iterable

from jail.features.git.storage import layout, notes, vetted
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.objects import object_id
from jail.features.git.storage.running import Git
from jail.plan.rules import within
from jail.policy import executed

_RAW = "--stdin --raw -z -c --root --full-history --no-abbrev --no-renames --format="
_MODE_ID_AND_PATH = r":(?:\d{6} )*(\d{6}) (?:\w+ )+(\w+) [A-Z]+\0([^\0]+)"


def note_commits(git: Git, place: Place, work_trees: Iterable[str], tips: Iterable[str]) -> None:
    """Record what these commits of a jail's put in held directories, before the host has them."""
    held, tops = place.setup.held, list(work_trees)
    names = {p[len(top) + 1 :] for top in tops for p in held if p.startswith(f"{top}/")}
    names.update(executed.HELD)  # A later jail may hold what this one stages, or may write.
    if not (new := "".join(f"{tip}\n" for tip in tips)):
        return
    known = "".join(f"^{tip}\n" for tip in git.text("rev-parse", "--all").split())
    raw = git.text("log", *_RAW.split(), "--", *names, input=new + known)
    # One that is not on record has just come, and what is in it may be the command's.
    users = list(filter(vetted.Record(place.setup.state_dir).has, held)) if raw else []
    for mode, blob, path in re.findall(_MODE_ID_AND_PATH, raw):
        if not any(_is_on_host(f"{top}/{path}", mode, blob, users) for top in tops):
            notes.remember_version(place.setup.state_dir, place.path, path, blob)


def _is_on_host(path: str, mode: str, blob: str, held: list[str]) -> bool:
    """In a held directory that version is the user's, though a jail has stashed or committed it."""
    found = HOST.stat(path) if any(within(path, each) for each in held) else None
    content = HOST.read(path, 1 << 26) if found and _as_in_git(found.st_mode) == mode else None
    return content is not None and object_id(b"blob", content, blob) == blob


def has(checkout: Checkout, path: str, content: bytes | None, mode: int) -> bool:
    """Whether the user's own history has this version of a file. A mode of 0 is its deletion."""
    if mode and content is None:  # It is too large, or cannot be read.
        return False
    git, name = checkout.git[HOST_SIDE], os.path.relpath(path, checkout.work_tree)
    zeros = "0" * checkout.repository.id_length
    shown = HOST.read(path, 1 << 26) if content is None else content
    blob = object_id(b"blob", shown or b"", zeros)
    version = zeros if content is None else blob
    common = layout.common_dir_of(checkout.place.path)
    if notes.knows_version(checkout.place.setup.state_dir, common, name, version):
        return False
    if content is None and git.attempt("rev-parse", "-q", "--verify", f"HEAD:{name}"):
        return False
    search = ("--all", "--raw", "-m", "--root", "--no-abbrev", "--format=", f"--find-object={blob}")
    raw = git.attempt("log", *search, "--", f":(literal){name}") or ""
    versions = re.findall(r"^:\d+ (\d+) \w+ (\w+) ", raw, re.M)
    return any(found == blob and (not mode or kind == _as_in_git(mode)) for kind, found in versions)


def _as_in_git(mode: int) -> str:
    return "120000" if stat.S_ISLNK(mode) else "100755" if mode & stat.S_IXUSR else "100644"
