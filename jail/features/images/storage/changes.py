"""Adding, listing and removing images. `store` describes the files.

A layer enters before the record that needs it, and a record before its name; they leave in the
opposite order. So a process that is killed leaves only rubbish, which `collect` deletes.
"""

import collections
import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from jail.errors import JailError, SetupError
from jail.features.images.storage import layers, rights, store
from jail.features.images.storage.store import Image
from jail.linux import atomic, locks


class Listed(NamedTuple):
    name: str | None  # None for a fork's image, or one whose name has moved on, while in use.
    digest: str
    size: int  # Bytes on disk.
    own_size: int  # What removing it would free.
    created: float
    last_used: float
    in_use: bool


class Hold:
    """Keeps an image and its layers in the store, until `release` or the holder's death."""

    def __init__(self, state_dir: str, image: Image) -> None:
        """Raises ProfileError if the image has been removed since it was found."""
        self.image, self._state_dir = image, state_dir
        try:
            self._lock = locks.Lock(store.record_path(state_dir, image.digest)).wait(fcntl.LOCK_SH)
        except FileNotFoundError:
            raise store.missing(image.name or image.digest) from None
        if os.fstat(self._lock.fd).st_nlink == 0:
            self._lock.release()
            raise store.missing(image.name or image.digest)

    def share(self) -> int:
        """A descriptor that keeps the image in place of this hold, for another process."""
        with contextlib.closing(self._lock):
            return os.dup(self._lock.fd)

    def release(self) -> None:
        """An image that has no name goes with its last hold."""
        if self._lock.fd < 0:
            return
        with self._lock, contextlib.suppress(OSError):
            os.utime(self._lock.fd)
        if not self._still_has_its_name():
            with contextlib.suppress(OSError):  # The next change to the store tries again.
                collect(self._state_dir)

    def _still_has_its_name(self) -> bool:
        name = self.image.name
        with contextlib.suppress(OSError):
            return name is not None and store.digest_of(self._state_dir, name) == self.image.digest
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


@contextlib.contextmanager
def _locked(state_dir: str) -> Iterator[str]:
    os.makedirs(state_dir, 0o700, exist_ok=True)
    with locks.directory(top := store.directory(state_dir)):
        for part in ("names", "records", "layers", "work"):
            os.makedirs(f"{top}/{part}", 0o700, exist_ok=True)
        yield top


@contextlib.contextmanager
def work_directory(state_dir: str) -> Iterator[str]:
    """An empty directory beside the layers. It goes afterwards, even if this process is killed."""
    with _locked(state_dir) as top:
        os.mkdir(path := f"{top}/work/{os.urandom(8).hex()}", 0o700)
        lock = locks.Lock(path).wait()
    with lock:
        try:
            layers.inherit_no_acl(path)
            yield path
        finally:
            delete(path)


def add(state_dir: str, upper: str, parent: Image | None, name: str | None) -> Hold:
    """Make an image of `parent` with the directory `upper` on top, and hold it.

    `upper` is taken by rename, so make it in a `work_directory`. Nothing may write to it any more.
    The caller holds `parent`, which also gives the settings; to
    replace some of its layers with `upper`, pass `parent._replace(layers=those_to_keep)`.
    """
    if name is not None:
        store.checked_name(name)
    layer = store.layer_path(state_dir, os.urandom(32).hex())
    image = parent or Image(None, "", (), (), None, 0, 0)
    with work_directory(state_dir) as work:
        os.mkdir(ready := f"{work}/layer", 0o700)
        os.rename(upper, files := f"{ready}/files")
        describe(files, rights.size(files))
        with _locked(state_dir):
            os.rename(ready, os.path.dirname(layer))
            hold = _record(state_dir, image._replace(layers=(layer, *image.layers)), name)
    if name is not None:
        with contextlib.suppress(OSError):
            collect(state_dir)  # The image that had this name.
    return hold


def describe(layer: str, size: int, *, names_others: bool = False) -> None:
    """Write, beside a new layer's `files`, what the store knows of it."""
    with open(f"{os.path.dirname(layer)}/size", "w") as file:
        file.write(str(size))
    if names_others:
        os.mknod(f"{os.path.dirname(layer)}/others")


def names_others(layer: str) -> bool:
    return os.path.exists(f"{os.path.dirname(layer)}/others")


def add_stored(
    state_dir: str, image: Image, name: str | None, new: Mapping[str, str] | None = None
) -> Hold | None:
    """Make an image of `image`'s layers and settings. None if one of the layers is not stored.

    For those that may not be, `new` gives a layer in a `work_directory`, after `describe`.
    """
    with _locked(state_dir):
        for layer, made in (new or {}).items():
            if not os.path.isdir(layer):
                os.rename(os.path.dirname(made), os.path.dirname(layer))
        if not all(map(os.path.isdir, image.layers)):
            return None
        hold = _record(state_dir, image, name)
    with contextlib.suppress(OSError):
        collect(state_dir)
    return hold


def hold_stored(state_dir: str, layers: Sequence[str]) -> Hold | None:
    """Hold as many of `layers` as are stored, counting from the lowest, which is the last."""
    with _locked(state_dir):
        stored = tuple(itertools.takewhile(os.path.isdir, reversed(layers)))[::-1]
        # No other image has an empty USER, so this makes none count as in use.
        image = Image(None, "", stored, (), None, 0, 0, user="")
        return _record(state_dir, image, None) if stored else None


def _record(state_dir: str, image: Image, name: str | None) -> Hold:
    """The name, digest, size and time of `image` do not count."""
    layer_ids = list(map(store.layer_id, image.layers))
    settings = (
        f for f in Image._fields if f not in ("name", "digest", "layers", "size", "created")
    )
    facts = {"layers": layer_ids} | {field: getattr(image, field) for field in settings}
    digest = f"sha256:{hashlib.sha256(json.dumps(facts).encode()).hexdigest()}"
    path = store.record_path(state_dir, digest)
    if not os.path.exists(path):
        more = {"version": store.VERSION, "size": _size(image.layers), "created": time.time()}
        atomic.write(path, json.dumps(facts | more).encode())
    if name is not None:
        atomic.write(store.name_path(state_dir, name), digest.encode())
    return Hold(state_dir, store.read(state_dir, digest, name))


def _size(stack: Sequence[str]) -> int:
    total = 0
    for layer in stack:
        with open(f"{os.path.dirname(layer)}/size") as file:
            total += int(file.read())
    return total


def _digests(state_dir: str) -> list[str]:
    listed = (f"sha256:{each}" for each in os.listdir(f"{store.directory(state_dir)}/records"))
    return list(filter(store.DIGEST.fullmatch, listed))


def _named(state_dir: str) -> dict[str, str]:
    return {name: store.digest_of(state_dir, name) for name in store.names(state_dir)}


def _unnamed(state_dir: str) -> set[str]:
    return set(_digests(state_dir)) - set(_named(state_dir).values())


def listing(state_dir: str) -> list[Listed]:
    """A row for each name, and for each image that has none but is in use. It walks no layer."""
    if not os.path.isdir(store.directory(state_dir)):
        return []
    rows = []
    with _locked(state_dir):
        named: list[tuple[str | None, str]] = list(_named(state_dir).items())
        named += [(None, each) for each in _unnamed(state_dir)]
        images = {digest: store.read(state_dir, digest, name) for name, digest in named}
        users = collections.Counter(layer for _, each in named for layer in images[each].layers)
        for name, digest in named:
            image, path = images[digest], store.record_path(state_dir, digest)
            own_size = _size([layer for layer in image.layers if users[layer] == 1])
            unused = _is_unused(path)
            used = os.stat(path).st_mtime if unused else time.time()
            if name is not None or not unused:
                rows.append(
                    Listed(name, digest, image.size, own_size, image.created, used, not unused)
                )
    return rows


def remove_name(state_dir: str, name: str) -> None:
    """Raises JailError if the image is in use. Call `collect` after the last, to free the space."""
    with _locked(state_dir):
        if not (store.NAME.fullmatch(name) and os.path.exists(store.name_path(state_dir, name))):
            raise store.missing(name)
        digest = store.digest_of(state_dir, name)
        record = store.record_path(state_dir, digest)
        in_use = os.path.isfile(record) and not _is_unused(record)
        if in_use and list(_named(state_dir).values()).count(digest) == 1:
            raise JailError(f"the image {name} is in use; end its jails first (see `jail ps`)")
        os.unlink(store.name_path(state_dir, name))


def collect(state_dir: str) -> None:
    """Delete what has neither a name nor a hold, and whatever killed processes left."""
    if not os.path.isdir(store.directory(state_dir)):
        return
    with work_directory(state_dir) as doomed, _locked(state_dir) as top:
        for digest in _unnamed(state_dir):
            with locks.Lock(record := store.record_path(state_dir, digest)) as lock:
                if lock.take():
                    os.unlink(record)
        for entry in _unneeded_layers(state_dir):
            os.rename(f"{top}/layers/{entry}", f"{doomed}/{entry}")
        for entry in os.listdir(f"{top}/work"):
            # Its maker may be deleting it.
            with contextlib.suppress(FileNotFoundError), locks.Lock(f"{top}/work/{entry}") as lock:
                if lock.take():
                    os.rename(f"{top}/work/{entry}", f"{doomed}/{entry}")


def rubbish(state_dir: str) -> list[str]:
    """The directories that `collect` would delete."""
    if not os.path.isdir(store.directory(state_dir)):
        return []
    with _locked(state_dir) as top:
        unnamed = _unnamed(state_dir)
        dead = {digest for digest in unnamed if _is_unused(store.record_path(state_dir, digest))}
        work = (f"{top}/work/{entry}" for entry in os.listdir(f"{top}/work"))
        unneeded = (f"{top}/layers/{entry}" for entry in _unneeded_layers(state_dir, dead))
        return [*unneeded, *filter(_is_unused, work)]


def _is_unused(path: str) -> bool:
    with contextlib.suppress(FileNotFoundError), locks.Lock(path) as lock:
        return lock.take()
    return False


def _unneeded_layers(state_dir: str, dead: Iterable[str] = ()) -> set[str]:
    unneeded = set(os.listdir(f"{store.directory(state_dir)}/layers"))
    for digest in set(_digests(state_dir)).difference(dead):
        try:
            unneeded -= set(map(store.layer_id, store.read(state_dir, digest).layers))
            unneeded.discard(store.plain_layer_id(digest))
        except SetupError:  # A later release's image may need any of them.
            return set()
    return unneeded


def delete(path: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)
        return
    rights.remove(path)
