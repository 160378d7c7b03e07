"""Following the linked worktrees that either side of a repository adds, moves or removes."""

import os
from collections.abc import Iterator

from jail.features.git.storage import layout, vetted
from jail.features.git.storage.checkout import Checkout
from jail.features.git.storage.layout import HOST, Place
from jail.linux.tree import Tree
from jail.plan import system


def begin(checkout: Checkout) -> None:
    """Git in the jail then knows which branches are checked out elsewhere."""
    place = checkout.place
    Tree(place.private_root, place.setup.owner).make_directory(place.relative)
    place.private.write("commondir", b"../..\n")
    place.private.write("gitdir", place.host.read("gitdir", 8192) or b"")
    if checkout.work_tree is None:
        place.private.write("locked", b"it is outside the jail\n")
    checkout.begin()
    checkout.remember(is_outside=checkout.work_tree is None)
    follow(checkout)


def follow(checkout: Checkout) -> None:
    """When the user moves a worktree, git in the jail must learn its new path."""
    place, before = checkout.place, checkout.past.get("dot_git")
    if (now := layout.pointer("gitdir", tree=place.host)) != before:
        if now and layout.pointer("gitdir", tree=place.private) == before:
            place.private.write("gitdir", os.fsencode(f"{now}\n"))
        checkout.remember(dot_git=now)
    if checkout.work_tree and checkout.past.get("is_outside"):
        place.private.remove("locked")
        checkout.remember(is_outside=False)


def is_dropped(checkout: Checkout) -> bool:
    """Whether it is a worktree of a jail's, whose git directory a command has removed."""
    is_gone = bool(checkout.past) and not checkout.place.private.stat("HEAD")
    return is_gone and vetted.is_linked_by_a_jail(checkout.place)


def remove_if_dropped(checkout: Checkout) -> bool:
    """A worktree that a jail made, and has removed, goes on the host too."""
    if not is_dropped(checkout):
        return False
    place = checkout.place
    dot_git = layout.pointer("gitdir", tree=place.host) or "/"
    leads_to = layout.git_dir_of(os.path.dirname(dot_git))  # Another may have taken its place.
    if place.setup.may_write(dot_git) and leads_to != place.path:
        HOST.remove(place.path)
        HOST.remove(place.records)
        return True
    return False


def forget_removed(repository: Place) -> None:
    """Those that the user has removed."""
    for name in _in_private(repository):
        place = repository._replace(path=f"{repository.path}/{name}")
        if os.path.exists(place.records) and not os.path.exists(place.path):
            repository.private.remove(name)
            HOST.remove(place.records)


def forget_temporary(repository: Place) -> None:
    """Call once no jail has the store. Their directories went with the jail that made them."""
    for name in _in_private(repository):
        dot_git = layout.pointer(f"{name}/gitdir", tree=repository.private) or ""
        is_in_home = repository.setup.is_lasting and dot_git.startswith(f"{system.HOME}/")
        if not is_in_home and not repository.host.stat(name):
            repository.private.remove(name)


def _in_private(repository: Place) -> Iterator[str]:
    if repository.private.kind("worktrees") == "directory":
        yield from (f"worktrees/{name}" for name in repository.private.names("worktrees"))
