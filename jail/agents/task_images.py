"""The image of a harness's task: one that was imported, or its Dockerfile's, built once.

STATE/builds/KEY   Locked by whoever builds. It holds the digest of the image that KEY gave.
"""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import jail
from jail import Image, places
from jail.agents.compose import Build, Service
from jail.errors import ProfileError, host_failures
from jail.text import printable
from jail.threads import in_thread

Log = Callable[[str], object]
ANY_PUBLIC_HOST = ("*:*",)

_LARGEST_DOCKERFILE = 1 << 22


async def image_of(service: Service, build_hosts: Sequence[str], log: Log) -> Image:
    if (build := service.build) is None:
        return await in_thread(lambda: imported(service.image or ""))
    cancelled = threading.Event()

    def report(text: str) -> None:
        if cancelled.is_set():
            raise asyncio.CancelledError  # In the thread, where it ends the build.
        log(printable(text.rstrip()))

    try:
        return await in_thread(lambda: _built(build, build_hosts, report))
    finally:
        cancelled.set()


def _stored() -> dict[str | None, Image]:
    return {image.name: image for image in jail.images()}


def imported(name: str) -> Image:
    stored = _stored()
    stored |= {image.digest: image for image in stored.values()}
    for spelling in (name, f"{name}:latest", name.removesuffix(":latest")):
        if spelling in stored:
            return stored[spelling]
    command = shlex.join(["jail", "images", "import", f"docker://{name}", "--name", name])
    raise ProfileError(f"the task's image has not been imported. Run: {printable(command)}")


def _built(build: Build, hosts: Sequence[str], report: Log) -> Image:
    with host_failures(f"build {printable(str(build.file))}"):
        key = _key(build)
        with _locked(key) as note:
            name = f"task/{key}"
            if (found := _stored().get(name)) and found.digest == note.read():
                return found
            report(f"building {build.file} as {name}")
            image = jail.build_image(
                build.context,
                name,
                file=build.file,
                build_args=dict(build.args),
                target=build.target,
                allow_host=hosts,
                on_output=report,
            )
            note.truncate(0)
            if _key(build) == key:  # Otherwise the image may have some of an edit that came since.
                note.write(image.digest)
            return image


@contextlib.contextmanager
def _locked(key: str) -> Iterator[IO[str]]:
    os.makedirs(places.state_dir(), 0o700, exist_ok=True)
    os.makedirs(directory := f"{places.state_dir()}/builds", 0o700, exist_ok=True)
    with open(f"{directory}/{key}", "a+", errors="replace") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        try:
            note.seek(0)
            yield note
            note.flush()
        finally:
            fcntl.flock(note, fcntl.LOCK_UN)  # A forked child may have a copy of the descriptor.


def _text(path: Path) -> str:
    if not path.is_file():
        raise ProfileError(f"{printable(str(path))} is not a file")
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        if len(text := file.read(_LARGEST_DOCKERFILE + 1)) > _LARGEST_DOCKERFILE:
            raise ProfileError(f"{printable(str(path))} is larger than 4M")
    return text


def _key(build: Build) -> str:
    """A hash of all that the build reads on this machine."""
    dockerfile = _text(build.file)
    total = hashlib.sha256(ascii((dockerfile, sorted(build.args), build.target)).encode())
    for fact in (*_bases(build, dockerfile), *_entries(build.context, _ignored(build))):
        total.update(ascii(fact).encode())
    return total.hexdigest()[:32]


def _bases(build: Build, dockerfile: str) -> list[str]:
    """The digest of each stored image that a FROM could mean. One too many costs only a build."""
    mentions = " ".join([dockerfile, *dict(build.args).values()])
    words = set(re.findall(r"[\w.-]+", mentions)) | set(re.findall(r"\w[\w.-]*", mentions))
    stems = (
        (re.split("[:@]", str(name).rpartition("/")[2])[0], i) for name, i in _stored().items()
    )
    return [image.digest for stem, image in stems if stem in words]


def _ignored(build: Build) -> set[str]:
    """The entries of the context that .dockerignore names outright, such as a folder of logs."""
    file = build.context / ".dockerignore"
    rivals = [build.context / ".containerignore", *build.file.parent.glob("*?.*ignore")]
    if not file.is_file() or any(map(os.path.lexists, rivals)):
        return set()
    lines = {line.strip().strip("/") for line in _text(file).splitlines()}
    if any(line.startswith("!") for line in lines):
        return set()
    return {line for line in lines if re.fullmatch(r"[\w.-]+", line)} - {file.name}


def _entries(context: Path, ignored: set[str]) -> Iterator[tuple[str, int, str]]:
    """Each path, its mode, and its content's hash or its link's text."""
    paths = sorted(set(os.listdir(context)) - ignored)
    for relative in paths:  # The list grows as we go.
        mode, content = (path := context / relative).lstat().st_mode, ""
        if stat.S_ISDIR(mode):
            paths += (f"{relative}/{name}" for name in sorted(os.listdir(path)))
        elif stat.S_ISLNK(mode):
            content = os.readlink(path)
        elif stat.S_ISREG(mode):
            with open(path, "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        yield relative, mode, content
