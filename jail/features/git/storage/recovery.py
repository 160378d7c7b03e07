"""Letting cross what a killed jail left, and tidying once the last jail of a store has gone."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from functools import partial

from jail.errors import JailError
from jail.features.git.storage import (
    layout,
    linked_worktrees,
    repair,
    setup,
    vetted,
    vetting,
    writers,
)
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.merging import Ways
from jail.features.git.storage.setup import Setup, name_for
from jail.features.git.storage.survey import Survey
from jail.features.git.storage.trees import Trees
from jail.linux import atomic, coreutils, locks
from jail.plan.rules import within


def is_unused(store: str) -> bool:
    """Each open jail has a shared lock on its store."""
    with locks.Lock(store) as lock:
        return lock.take(fcntl.LOCK_EX)


def stores(state_dir: str) -> list[Setup]:
    """Those of live jails, the last used first."""
    top = f"{os.path.realpath(state_dir)}/repositories/stores"
    found = (Setup.of(f"{top}/{name}") for name in (os.listdir(top) if os.path.isdir(top) else ()))
    return sorted(filter(None, found), key=last_used, reverse=True)


def store_named(state_dir: str, store_id: str) -> Setup | None:
    top = f"{os.path.realpath(state_dir)}/repositories/stores"
    names = os.listdir(top) if os.path.isdir(top) else []
    return next((Setup.of(f"{top}/{name}") for name in names if name[:12] == store_id), None)


def finish_all(state_dir: str, workspace: str, tell: Callable[[str], None]) -> bool:
    """Returns whether a jail of the workspace had ended before all had crossed."""
    was_unfinished = False
    for given in stores(state_dir):
        is_flagged = os.path.exists(f"{given.store}/{setup.UNFINISHED}")
        is_open = any(each.store == given.store for each in writers.near(state_dir, given.trees))
        if given.workspace == workspace and (is_flagged or is_open):
            trees = finish(given.store, tell)
            for warning in take_untold(given):
                tell(warning)
            is_unfinished = os.path.exists(f"{given.store}/{setup.UNFINISHED}")
            if is_unfinished and trees and (gone := trees.missing_tree):
                tell(f"{gone} is gone; if you have moved it, move it back to get a jail's commits")
                continue
            was_unfinished |= is_unfinished
            if trees and trees.is_pending and is_unused(given.store):
                raise JailError(f"not all that a jail did in {workspace} could cross yet")
            given.flag(setup.UNFINISHED, False)
    return was_unfinished


def last_used(given: Setup) -> float:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(f"{given.store}/setup.json").st_mtime
    return 0


def users_of(given: Setup) -> str:
    """A directory on which each open jail of the workspace has a shared lock.

    Its files are the warnings that nobody has been given yet.
    """
    os.makedirs(
        path := f"{given.state_dir}/repositories/workspaces/{name_for(given.workspace)}",
        0o700,
        exist_ok=True,
    )
    return path


def finish_unattended(store: str) -> None:
    """For the fork server, which has nobody to warn. `take_untold` gives its warnings later."""
    if given := Setup.of(store):
        finish(store, partial(keep_untold, given))


def keep_untold(given: Setup, *warnings: str) -> None:
    for warning in warnings:
        with contextlib.suppress(OSError):  # A full disk must not stop the look.
            atomic.write(f"{users_of(given)}/{name_for(warning)}", os.fsencode(warning))


def take_untold(given: Setup) -> Iterator[str]:
    """Each is given once, to whichever jail or `jail apply` of the workspace comes first."""
    directory = users_of(given)
    for path in (f"{directory}/{name}" for name in os.listdir(directory) if name[0] != "."):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            os.unlink(path)
            yield os.fsdecode(file.read())


def finish(store: str, tell: Callable[[str], None]) -> Trees | None:
    """Take the look that ends a jail. It does no harm where none was killed."""
    given = Setup.of(store)
    if given is None or given.is_staged or not given.is_in_place:
        return None
    trees = Trees(given, Ways(), tell)
    with trees.turn(), trees.harmless_if_it_fails():
        dead = [
            each
            for each in writers.near(given.state_dir, given.trees)
            if each.store == store and not each.is_alive
        ]
        is_last = is_unused(store)
        dead = [each for each in dead if is_last or not each.is_forked_worker]
        if is_last:
            repair.repair(trees)
        for _ in range(2):  # The first learns of the submodules that the second hands over.
            trees.look(None, is_between_commands=True, is_quiet=is_last)
        if dead:
            given.flag(setup.UNFINISHED, True)
        for each in dead:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(each.file)
        if is_last:
            tidy(trees)
    return trees


def remove(given: Setup) -> None:
    """Whatever a killed jail left crosses first."""
    finish_all(given.state_dir, given.workspace, partial(keep_untold, given))
    with locks.Lock(given.store) as lock:
        if not lock.take(fcntl.LOCK_EX):
            raise JailError("a jail is using it")
        os.rename(given.store, doomed := f"{given.state_dir}/repositories/removed-{given.id}")
    coreutils.remove(doomed)


def rescue(
    trees: Trees, moves: dict[str, str], tell: Callable[[str], None], *, has_ended: bool
) -> None:
    """In place of a look, once the user has moved or removed a tree of an open jail."""
    given, now = trees.setup.after(moves), partial(setup.relocated, moves)
    if not given.is_in_place:  # It was removed, so whatever is there now is the user's.
        given = _without_workspace(given)
    there = Trees(given, Ways(inward=False), tell)
    for each in (each for each in trees.repositories if each.has_begun):
        place = Place(given, now(each.place.root), now(each.place.path))
        there.survey.add(place, {now(d): now(top) for d, top in each.work_trees.items()})
    if has_ended and trees.own:
        there.own, there.marker = trees.own._replace(trees=given.trees), trees.marker
        there.set_aside_unvetted(partial(_is_known, trees.survey, moves))
    if not moves:
        return
    if has_ended and is_unused(given.store):
        repair.repair(there)
    for each in there.repositories:
        there.sync(each, there.ways, is_between_commands=False)
    given.flag(setup.WAITING, True)  # Only a look at the old paths can tell.
    if has_ended and any(each.is_pending for each in there.repositories):
        given.flag(setup.UNFINISHED, True)
        tell(
            "not all that the command did in git has reached you; "
            f"move back {' and '.join(moves)}, and run `jail apply`"
        )


def _without_workspace(given: Setup) -> Setup:
    is_gone = partial(within, directory=given.workspace)
    writable = {path: each and not is_gone(path) for path, each in given.writable.items()}
    held = [path for path in given.held if not is_gone(path)]
    return given._replace(writable=writable | {given.workspace: False}, held=held)


def _is_known(before: Survey, moves: dict[str, str], top: str) -> bool:
    """Whether its `.git` was vetted. The user may since have moved or repaired it."""
    if before.has_seen(vetted.identity(dot_git := f"{top}/.git")):
        return True
    now = partial(setup.relocated, moves)
    git_dirs = [now(git_dir) for old, git_dir in before.git_dirs.items() if now(old) == top]
    return HOST.kind(dot_git) == "file" and layout.git_dir_of(top) in git_dirs


def tidy(trees: Trees) -> None:
    """Call in a turn, while no jail has the store."""
    given = trees.setup
    for repository in trees.repositories:
        if repository.is_jails:
            with contextlib.suppress(OSError):  # It also works where it is.
                vetting.unpark(repository.place)
        linked_worktrees.forget_temporary(repository.place)
    if not given.is_lasting:
        for repository in trees.repositories:
            if not repository.is_jails:  # Those settings may be the user's own.
                repository.discard_own(keep_for_review=True)
        trees.note_waiting()
    with locks.Lock(users_of(given)) as lock:  # Another store's jail may be using them.
        if lock.take(fcntl.LOCK_EX):
            trees.held.remove_mount_points()
