"""A workspace's checkpoints on disk. Each is a JSON file, and they share their contents.

STATE/checkpoints/KEY/ has ID.json for each, `objects/` with files named for their digests, and a
cache. Its lock is shared while checkpoints are made or read, and exclusive while any are removed.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from jail.errors import JailError
from jail.features.git.storage.setup import birth_of, name_for
from jail.linux import atomic, content, coreutils, locks

VERSION = 1
CACHE = "cache"
_PARTS = 64  # Of a list of files. Checkpoints share those in which nothing has changed.
_SMALL = 1 << 20

Occasion = Literal["jail", "work", "apply", "undo"]
Files = dict[str, tuple[int, str]]  # By path: the mode, or 0 for an absent one, and the digest.


class Birth(NamedTuple):
    path: str
    inode: int
    time_ns: int


class Checkpoint(NamedTuple):
    id: str
    occasion: Occasion  # All but "work" come before what they name.
    about: str
    workspace: str
    is_whole: bool  # Otherwise it speaks only of the paths that it lists.
    parts: list[str]
    file_count: int
    # The digest of a list of paths: ignored, hidden, or in `too_large`. If it is not whole, those
    # of its files that git ignored.
    left_out: str
    too_large: list[str]  # Files, and directories that lie too deep.
    repositories: dict[str, str]  # The digest of each one's state, by its path from the workspace.
    patterns: list[str]  # Those that the profile hides.
    account: list[Any] | None
    mode: int | None = None  # Of the workspace itself.
    inodes: list[str] | None = None  # The digests of lists, with the number of all that is saved.
    births: str | None = None  # If it is not whole, the digest of a list of `Birth`s.
    # Once an undo is done: the id that it went back to, and the digest of the paths that are back.
    undone: list[str] | None = None
    repositories_after: dict[str, str] | None = None  # Once an apply or an undo is done.

    @property
    def time(self) -> float:
        return int(self.id, 16) / 1000


class Store:
    def __init__(self, state_dir: str, workspace: str) -> None:
        """They follow a workspace that is moved, and never go to another that takes its path."""
        birth = birth_of(workspace)
        key = name_for(birth) if "-" in birth else name_for(workspace, birth)
        self.workspace, self.directory = workspace, f"{state_dir}/checkpoints/{key}"

    def shared(self) -> locks.Lock:
        for path in (os.path.dirname(self.directory), self.directory, f"{self.directory}/objects"):
            os.makedirs(path, 0o700, exist_ok=True)
        lock = locks.Lock(self.directory).wait(fcntl.LOCK_SH)
        return lock if os.fstat(lock.fd).st_nlink else self.shared()  # A prune has removed it.

    def use(self) -> locks.Lock:
        """An open jail holds this, so that a prune leaves its way back."""
        with self.shared():
            return locks.Lock(f"{self.directory}/objects").wait(fcntl.LOCK_SH)

    @property
    def is_in_use(self) -> bool:
        with (
            contextlib.suppress(FileNotFoundError),
            locks.Lock(f"{self.directory}/objects") as lock,
        ):
            return not lock.take()
        return False

    def ids(self) -> list[str]:
        """The latest first."""
        names = os.listdir(self.directory) if os.path.isdir(self.directory) else []
        return sorted(
            (n[:12] for n in names if re.fullmatch(r"[0-9a-f]{12}\.json", n)), reverse=True
        )

    def checkpoints(self) -> Iterator[Checkpoint]:
        for each in self.ids():
            with contextlib.suppress(FileNotFoundError, ValueError):  # Pruned, or torn.
                yield _load(f"{self.directory}/{each}.json")

    def new_id(self) -> str:
        """The time in milliseconds, and later than any other."""
        number = max([time.time_ns() // 10**6, *(int(each, 16) + 1 for each in self.ids()[:1])])
        while True:
            with contextlib.suppress(FileExistsError):
                os.mknod(f"{self.directory}/{number:012x}.json", 0o600)
                return f"{number:012x}"
            number += 1

    def save(self, checkpoint: Checkpoint) -> None:
        facts = {"version": VERSION, **checkpoint._asdict()}
        atomic.write(f"{self.directory}/{checkpoint.id}.json", json.dumps(facts).encode())

    def amend(self, checkpoint: Checkpoint) -> None:
        """Unless a later one has taken its place."""
        if os.path.exists(f"{self.directory}/{checkpoint.id}.json"):
            self.save(checkpoint)

    # Contents

    def path_of(self, digest: str) -> str:
        return f"{self.directory}/objects/{digest}"

    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        if not os.path.exists(self.path_of(digest)):
            atomic.write(self.path_of(digest), data, make_directory=False)
        return digest

    def put_file(self, fd: int) -> str:
        """Holes stay holes. The digest is of the copy, since the file may be changing."""
        if os.fstat(fd).st_size <= _SMALL:
            return self.put(os.pread(fd, _SMALL, 0))
        temporary = self.path_of(f".new-{os.urandom(8).hex()}")
        try:
            with open(temporary, "x+b") as copy:
                content.copy(fd, copy.fileno())
                digest = digest_of(copy.fileno())
            os.rename(temporary, self.path_of(digest))
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
        return digest

    def copy_out(self, digest: str, fd: int) -> None:
        with open(self.path_of(digest), "rb") as file:
            if digest != digest_of(file.fileno()):  # As after a power cut.
                raise JailError(f"{self.path_of(digest)} is damaged")
            content.copy(file.fileno(), fd)

    def get(self, digest: str) -> bytes:
        with open(self.path_of(digest), "rb") as file:
            return file.read()

    def put_json(self, value: object) -> str:
        return self.put(zlib.compress(json.dumps(value, sort_keys=True).encode(), 1))

    def get_json(self, digest: str) -> Any:
        try:
            return json.loads(zlib.decompress(self.get(digest)))
        except (zlib.error, ValueError):
            raise JailError(f"{self.path_of(digest)} is damaged") from None

    def put_files(self, files: Mapping[str, tuple[int, str]]) -> list[str]:
        parts: dict[int, Files] = {}
        for path, entry in files.items():
            number = zlib.crc32(os.fsencode(path.rpartition("/")[0])) % _PARTS
            parts.setdefault(number, {})[path] = entry
        return [self.put_json(parts[number]) for number in sorted(parts)]

    def files(self, checkpoint: Checkpoint) -> Files:
        parts = map(self.get_json, checkpoint.parts)
        return {path: (entry[0], entry[1]) for part in parts for path, entry in part.items()}

    def put_inodes(self, numbers: Iterable[int]) -> list[str]:
        parts: list[list[int]] = [[] for _ in range(_PARTS)]
        for number in sorted(numbers):
            parts[number % _PARTS].append(number)
        return list(map(self.put_json, filter(None, parts)))

    def inodes(self, checkpoint: Checkpoint) -> set[int]:
        return {number for part in checkpoint.inodes or () for number in self.get_json(part)}

    # Pruning

    def remove_older(self, before: float) -> None:
        with locks.Lock(self.directory).wait():
            if self.is_in_use:
                raise JailError("a jail is using them")
            kept = [each for each in self.checkpoints() if each.time >= before]
            if not kept:
                coreutils.remove(self.directory)
                return
            for name in (CACHE, *(f"{each}.json" for each in {*self.ids()} - {k.id for k in kept})):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{self.directory}/{name}")
            for name in self.unneeded(kept):
                os.unlink(self.path_of(name))

    def unneeded(self, kept: list[Checkpoint]) -> set[str]:
        """The objects that none of these checkpoints has."""
        parts = {part for each in kept for part in each.parts}
        needed = {entry[1] for part in parts for entry in self.get_json(part).values()}
        for each in kept:
            needed.update((each.left_out, each.births, *each.repositories.values()))
            needed.update((each.repositories_after or {}).values())
            needed.update(each.inodes or (), (each.undone or ())[1:])
        return set(os.listdir(f"{self.directory}/objects")) - parts - needed


def digest_of(fd: int) -> str:
    """Small files are read whole. For others, a hole costs nothing."""
    if os.fstat(fd).st_size <= _SMALL:
        return hashlib.sha256(os.pread(fd, _SMALL, 0)).hexdigest()
    return content.Digests().of(fd).hex()


def _load(path: str) -> Checkpoint:
    with open(path, "rb") as file:
        facts = json.load(file)
    if facts.pop("version") != VERSION:
        raise JailError(f"{path} is not in format {VERSION}, which this release reads")
    return Checkpoint(**facts)


def stores(state_dir: str) -> Iterator[Store]:
    top = f"{state_dir}/checkpoints"
    for name in sorted(os.listdir(top)) if os.path.isdir(top) else ():
        found = Store(state_dir, "")
        found.directory = f"{top}/{name}"
        found.workspace = next((each.workspace for each in found.checkpoints()), "")
        yield found
