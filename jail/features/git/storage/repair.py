"""Undoing what would keep every later jail from using a store: git's locks, and closed modes."""

import contextlib
import os
import stat

from jail.features.git.storage import vetting
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.trees import Trees
from jail.plan.rules import within


class _Bulk:
    """The directories of a repository that have many files, and none of git's locks."""

    def __contains__(self, path: object) -> bool:
        return str(path).endswith(("/objects", "/lfs", "/hooks"))


def _lacks_owner_rights(found: os.stat_result | None) -> bool:
    return found is not None and stat.S_ISDIR(found.st_mode) and found.st_mode & 0o700 != 0o700


def _restore_rights(top: str, *, is_held: bool) -> None:
    """A held file's mode is the user's to review, and an object may be a hard link to theirs."""
    with contextlib.suppress(OSError):  # A path is too long.
        vetting.open_directories(top)
    for path, found in HOST.walk(top):
        is_rewritten = not is_held and "/objects/" not in path.removeprefix(top)
        needed = stat.S_IRUSR | (stat.S_IWUSR if is_rewritten else 0)
        if stat.S_ISREG(found.st_mode) and ~found.st_mode & needed:
            with contextlib.suppress(OSError):
                HOST.chmod(path, stat.S_IMODE(found.st_mode) | needed)


def has_closed_modes(trees: Trees) -> bool:
    """Whether a command took rights away. A `chmod -R` in the workspace meets the tops first."""
    tops = {each.place.private_root for each in trees.repositories}
    tops.update(f"{held.copy.top}/{held.name}" for held in trees.held.present.values())
    return any(_lacks_owner_rights(HOST.stat(top)) for top in tops)


def repair(trees: Trees) -> None:
    """Call while no command can use the store."""
    given = trees.setup
    found = (Place(given, path, path) for path in (f"{top}/.git" for top in trees.walk.work_trees))
    parked = [
        path
        for path in (place.parked_root for place in found)
        if given.may_write(path) and HOST.kind(path) == "directory"
    ]
    tops = [f"{given.store}/git", f"{given.store}/held", *parked]

    def entries() -> dict[str, os.stat_result]:
        return {path: found for top in tops for path, found in HOST.walk(top, _Bulk())}

    if any(map(_lacks_owner_rights, (listed := entries()).values())) or trees.is_pending:
        for top in tops:
            _restore_rights(top, is_held=top == f"{given.store}/held")
        listed = entries()
    for path in listed:
        if path.endswith(".lock") and not within(path, f"{given.store}/held"):
            HOST.remove(path)  # A killed git has left it.
