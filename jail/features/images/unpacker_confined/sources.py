"""What a source holds: a root filesystem, an OCI layout or what `docker save` writes."""

import hashlib
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from jail.errors import JailError
from jail.features.images.storage import config, sizes
from jail.features.images.unpacker_confined import streams
from jail.features.images.unpacker_confined.streams import Budget, Hashed

Opener = Callable[[str], IO[bytes]]  # Opens a file of a layout, by its path there.

_OF_AN_ARCHIVE = re.compile(
    r"(blobs|[0-9a-f]{64}(\.json|\.tar|\.tar\.gz)?|sha256:[0-9a-f]{64})(/.*)?"
    r"|index\.json|manifest\.json|oci-layout|repositories"
)
_NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_MAX_NESTING = 4


class Blob(NamedTuple):
    file: IO[bytes]
    digest: str | None  # As it is stored. Docker's manifest does not say.
    size: int


class Source(NamedTuple):
    facts: Any  # The configuration, which a root filesystem gets from us.
    blobs: list[Blob]
    is_bare: bool = False  # A root filesystem: `facts` has its digest as stored, not unpacked.


def read(path: str, tag: str | None, max_size: int | None, temporary: str) -> Source:
    """`temporary` is a file to decompress an archive into."""
    if os.path.isdir(path):
        opener: Opener = lambda name: _open_regular(f"{path}/{name}")  # noqa: E731
        return _layout(opener, tag, os.path.exists(f"{path}/index.json"))
    file = _open_regular(path)
    size = _size(file)
    sizes.check(size, sizes.largest_source(max_size))
    if _starts_as_archive(file, Budget(size, max_size)):
        plain = _seekable(file, Budget(size, max_size), temporary)
        if found := _archive(plain, tag, Budget(size, max_size)):
            return found
    if tag:
        raise JailError(f"it is a root filesystem, so it has no tag {tag}")
    file.seek(0)
    digest = Hashed(file, int).digest()
    return Source({"rootfs": {"diff_ids": [digest]}}, [Blob(file, digest, size)], is_bare=True)


def _open_regular(path: str) -> IO[bytes]:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        raise JailError(f"{os.path.basename(path)} is not a regular file")
    return open(fd, "rb")


def _size(file: IO[bytes]) -> int:
    return file.seek(0, os.SEEK_END)


def _starts_as_archive(file: IO[bytes], budget: Budget) -> bool:
    stream = Hashed(streams.decompressed(file, streams.head_of(file)), budget.spend)
    for member in streams.members(streams.open_tar(stream.as_file()), budget):
        if (name := os.path.normpath(member.name)) != ".":
            return _OF_AN_ARCHIVE.fullmatch(name) is not None
    return False


def _seekable(file: IO[bytes], budget: Budget, temporary: str) -> IO[bytes]:
    plain = streams.decompressed(file, streams.head_of(file))
    if plain is file:
        return file
    with open(temporary, "wb") as copy:
        shutil.copyfileobj(Hashed(plain, budget.spend).as_file(), copy, sizes.CHUNK)
    return open(temporary, "rb")


def _archive(file: IO[bytes], tag: str | None, budget: Budget) -> Source | None:
    archive = streams.open_tar(file)
    index = {os.path.normpath(each.name): each for each in streams.members(archive, budget)}

    def opener(name: str) -> IO[bytes]:
        member = index.get(os.path.normpath(name))
        if member and member.issym():  # Docker stores a repeated layer once.
            member = index.get(os.path.normpath(f"{os.path.dirname(name)}/{member.linkname}"))
        elif member and member.islnk():
            member = index.get(os.path.normpath(member.linkname))
        if not (member and member.isreg()):
            raise JailError(f"the archive lacks {name:.200}")
        return tarfile.ExFileObject(archive, member)

    if "manifest.json" in index:
        return _layout(opener, tag, False)
    return _layout(opener, tag, True) if "oci-layout" in index else None


def _layout(opener: Opener, tag: str | None, is_oci: bool) -> Source:
    try:
        return _oci(opener, tag) if is_oci else _docker(opener, tag)
    except (AttributeError, KeyError, TypeError):
        raise JailError("its manifest is malformed") from None
    except FileNotFoundError as error:
        raise JailError(f"the layout lacks {os.path.basename(error.filename)}") from None


def _json(opener: Opener, name: str, digest: str | None = None) -> Any:
    with opener(name) as file:
        data = file.read(config.MAX_JSON + 1)
    if digest and len(data) <= config.MAX_JSON:
        verify(name, digest, f"sha256:{hashlib.sha256(data).hexdigest()}")
    return config.loads(data, name)


def verify(what: str, expected: str, found: str) -> None:
    if found != expected:
        raise JailError(f"{what} does not match its digest: it should be {expected}, not {found}")


def _blob_name(descriptor: Any) -> str:
    return "blobs/" + config.checked_digest(descriptor["digest"]).replace(":", "/")


def _described(opener: Opener, descriptor: Any) -> Any:
    return _json(opener, _blob_name(descriptor), descriptor["digest"])


def _blobs(opener: Opener, layers: list[tuple[str, str | None]]) -> list[Blob]:
    if len(layers) > config.MAX_LAYERS:
        raise JailError(f"it has {len(layers)} layers, and the limit is {config.MAX_LAYERS}")
    files = {name: opener(name) for name in dict(layers)}
    return [Blob(files[name], digest, _size(files[name])) for name, digest in layers]


def _oci(opener: Opener, tag: str | None) -> Source:
    def tags(entry: Any) -> list[str]:
        annotations = entry.get("annotations") or {}
        return [annotations[key] for key in _NAME_ANNOTATIONS if key in annotations]

    entries = _tagged(_json(opener, "index.json")["manifests"] or [], tags, tag)
    for _ in range(_MAX_NESTING):
        entries = _for_this_machine(entries)
        if len({entry["digest"] for entry in entries}) > 1 and any(map(tags, entries)):
            raise _several([name for entry in entries for name in tags(entry)])
        if len({entry["digest"] for entry in entries if not entry.get("platform")}) > 1:
            raise JailError("it holds several images, and none has a tag to choose it by")
        manifest = _described(opener, entries[0])  # Of one platform's variants, OCI says the first.
        if "manifests" not in manifest:
            layers = [(_blob_name(each), each["digest"]) for each in manifest["layers"] or []]
            facts = _described(opener, manifest["config"])
            config.parse(facts)  # Before the layers, which another machine's image may lack.
            return Source(facts, _blobs(opener, layers))
        entries = manifest["manifests"]
    raise JailError(f"its indexes are nested more than {_MAX_NESTING} deep")


def _for_this_machine(entries: list[Any]) -> list[Any]:
    def platform(entry: Any) -> str:
        given = entry.get("platform") or {}
        return f"{given.get('os') or 'linux'}/{given.get('architecture') or config.ARCHITECTURE}"

    if not entries:
        raise JailError("it holds no image")
    if native := [e for e in entries if platform(e) == f"linux/{config.ARCHITECTURE}"]:
        return native
    raise config.foreign(", ".join(dict.fromkeys(map(platform, entries))))


def _docker(opener: Opener, tag: str | None) -> Source:
    def tags(entry: Any) -> list[str]:
        return list(entry.get("RepoTags") or [])

    entries = _tagged(_json(opener, "manifest.json"), tags, tag)
    if len(entries) != 1:
        raise _several([name for entry in entries for name in tags(entry)])
    name = entries[0]["Config"]
    named_for = re.search("[0-9a-f]{64}", name)
    facts = _json(opener, name, f"sha256:{named_for[0]}" if named_for else None)
    return Source(facts, _blobs(opener, [(each, None) for each in entries[0]["Layers"] or []]))


def _tagged(entries: list[Any], tags: Callable[[Any], list[str]], tag: str | None) -> list[Any]:
    def matches(name: str) -> bool:
        return name == tag or name.endswith((f":{tag}", f"/{tag}"))

    if not entries:
        raise JailError("it holds no image")
    if tag is None:
        return entries
    if chosen := [entry for entry in entries if any(map(matches, tags(entry)))]:
        return chosen
    known = ", ".join(name for entry in entries for name in tags(entry))
    raise JailError(f"it has no tag {tag}; it has: {known or 'none':.500}")


def _several(tags: list[str]) -> JailError:
    known = ", ".join(tags) or "no tags"
    return JailError(f"it holds several images ({known:.500}); choose one, as in PATH:TAG")
