"""What git has of a file already. A jail could read that anyway, so it is no secret."""

import contextlib
import os
from collections.abc import Iterator

from jail.errors import JailError
from jail.features.git.storage import hosts_own, layout, vetting, writers
from jail.features.git.storage.layout import Place
from jail.features.git.storage.objects import object_id
from jail.features.git.storage.running import ConfinedGit, Git
from jail.features.git.storage.setup import Setup
from jail.linux.tree import Tree
from jail.plan.host import Host
from jail.plan.rules import ancestors


def versions(host: Host, work_tree: str, name: str, content: bytes) -> bytes | None:
    """The index's version of the file `name`, which may be empty. None if git has all `content`."""
    given = hosts_own.setup_for(work_tree)
    blobs = [object_id(b"blob", content, "0" * length) for length in (40, 64)]
    git = hosts_own.git_in(given, work_tree)
    with contextlib.suppress(JailError, OSError):
        if any(_has(each, blobs) for each in _repositories(given, work_tree, git)):
            return None
        if git:
            host.read(f"{git.env['GIT_DIR']}/index", 1)  # So that a plan goes stale with it.
            return git("cat-file", "blob", f":0:{name}")
    return b""


def _has(git: Git, blobs: list[str]) -> bool:
    answers = git.attempt("cat-file", "--batch-check", input="".join(f"{b}\n" for b in blobs)) or ""
    return any(answer.split(" ")[1:2] == ["blob"] for answer in answers.split("\n"))


def _repositories(given: Setup, work_tree: str, hosts: Git | None) -> Iterator[Git]:
    """The host's, and then those from which a running command may have checked the file out."""
    if hosts:
        yield hosts
    for above in ancestors(work_tree):  # A clone of a jail's may borrow from this one.
        if os.path.lexists(f"{above}/.git") and (outer := hosts_own.git_in(given, above)):
            yield outer
    for writer in writers.near(given.state_dir, [work_tree]):
        if (jails := Setup.of(writer.store)) is None or jails.git is None:
            continue
        common = layout.common_dir_of(layout.git_dir_of(work_tree) or "")
        place = Place(jails, common, common)
        if hosts is None and vetting.is_repository(Tree(f"{work_tree}/.git")):  # A new clone.
            yield ConfinedGit(jails, f"{work_tree}/.git", "", "", None, {})
        elif os.path.exists(trusted := f"{place.records}/config"):
            yield ConfinedGit(jails, place.private_root, "", "", trusted, {})
