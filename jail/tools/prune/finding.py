"""What in the state directory is old or left over, and not in use."""

import contextlib
import glob
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from jail.features.checkpoints.storage import store as checkpoints
from jail.features.git.storage import recovery, review, setup
from jail.features.homes.storage import store as homes
from jail.features.images import reclaiming
from jail.features.images.storage import changes, rights, writable
from jail.features.named.storage import claim
from jail.features.network import storage as answers
from jail.features.stage.api.stages import Stage
from jail.features.stage.storage import store as stages, usage
from jail.linux import coreutils


class Item(NamedTuple):
    kind: str
    name: str
    size: int  # Bytes on disk that removing it alone would free.
    last_used: float
    workspace: str | None
    remove: Callable[[], object]  # Raises JailError if a jail has taken it up since.


def unwanted(state_dir: str, before: float) -> list[Item]:
    """`before` is a time of last use. It spares nothing that a killed process left."""
    aged = (
        *_stages(state_dir),
        *_homes(state_dir),
        *_images(state_dir),
        *_answers(state_dir),
        *_private_repositories(state_dir),
    )
    old = (item for item in aged if item.last_used < before)
    return [
        *old,
        *_checkpoints(state_dir, before),
        *_leftovers(state_dir),
        *_names_of_dead_jails(state_dir),
    ]


def _stages(state_dir: str) -> Iterator[Item]:
    for stage in stages.stored(state_dir):
        found = usage.of(stage)
        if not found.in_use:
            discard = partial(_discard, stage.id)
            yield Item("stage", stage.id, found.size, found.last_used, stage.workspace, discard)


def _discard(stage_id: str) -> None:
    """As `jail discard`, which first takes back an apply that was killed half way."""
    Stage(stage_id).discard()


def _private_repositories(state_dir: str) -> Iterator[Item]:
    for given in recovery.stores(state_dir):
        if recovery.is_unused(given.store):
            is_unfinished = os.path.exists(f"{given.store}/{setup.UNFINISHED}")
            kind = "held" if is_unfinished or review.is_waiting(given.store) else "git"
            size, used = coreutils.size(given.store), recovery.last_used(given)
            yield Item(kind, given.id, size, used, given.workspace, partial(recovery.remove, given))


def _checkpoints(state_dir: str, before: float) -> Iterator[Item]:
    """One item for all of a workspace's old ones, as they share their contents."""
    for store in checkpoints.stores(state_dir):
        found = list(store.checkpoints())
        if (old := [each for each in found if each.time < before]) and not store.is_in_use:
            unneeded = store.unneeded(found[: len(found) - len(old)])
            size = sum(os.lstat(store.path_of(name)).st_blocks * 512 for name in unneeded)
            name, remove = f"{old[0].id} and before", partial(store.remove_older, before)
            yield Item("checkpoints", name, size, old[0].time, store.workspace, remove)


def _homes(state_dir: str) -> Iterator[Item]:
    for home in homes.listing(state_dir):
        if not home.in_use:
            remove = partial(homes.remove, state_dir, home.name)
            yield Item("home", home.name, home.size, home.last_used, home.workspace, remove)


def _images(state_dir: str) -> Iterator[Item]:
    for image in changes.listing(state_dir):
        if image.name and not image.in_use:
            remove = partial(changes.remove_name, state_dir, image.name)
            yield Item("image", image.name, image.own_size, image.last_used, None, remove)


def _answers(state_dir: str) -> Iterator[Item]:
    for path, workspace in answers.orphaned(state_dir):
        with contextlib.suppress(FileNotFoundError):
            found, name = os.stat(path), os.path.basename(path)[:12]
            remove = partial(os.unlink, path)
            yield Item("answers", name, found.st_size, found.st_mtime, workspace, remove)


def _leftovers(state_dir: str) -> Iterator[Item]:
    """Trees that nothing will ever take up again."""
    top = glob.escape(state_dir)
    half_removed = glob.glob(f"{top}/stages/*{stages.DISCARDED}")
    half_removed += glob.glob(f"{top}/homes/{homes.REMOVED}*")
    for path in (*writable.abandoned(state_dir), *half_removed):
        with contextlib.suppress(FileNotFoundError):
            name, used = os.path.relpath(path, state_dir), os.stat(path).st_mtime
            yield Item("leftover", name, rights.size(path), used, None, partial(_delete, path))
    if loans := reclaiming.due(state_dir):
        used, reclaim = os.stat(loans[0]).st_mtime, partial(reclaiming.sweep, state_dir)
        yield Item("leftover", "files of a jail's other users", 0, used, None, reclaim)
    if rubbish := changes.rubbish(state_dir):
        size, collect = sum(map(rights.size, rubbish)), partial(changes.collect, state_dir)
        used = os.stat(f"{state_dir}/images").st_mtime
        yield Item("leftover", "images without a name", size, used, None, collect)


def _names_of_dead_jails(state_dir: str) -> Iterator[Item]:
    for path in glob.glob(f"{glob.escape(state_dir)}/named/*.lock"):
        name = os.path.basename(path).removesuffix(".lock")
        with contextlib.suppress(FileNotFoundError):
            if not claim.is_held(name):
                used, clear = os.stat(path).st_mtime, partial(claim.clear_stale, name)
                yield Item("leftover", f"named/{name}", 0, used, None, clear)


def _delete(path: str) -> None:
    changes.delete(path)
    with contextlib.suppress(FileNotFoundError):
        os.rmdir(path)  # If anything is left, this says so.
