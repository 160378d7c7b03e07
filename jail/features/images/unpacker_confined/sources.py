"""What a source holds: a root filesystem, an OCI layout or what `docker save` writes."""

import contextlib
import errno
import hashlib
import itertools
import os
import re
import shutil
import stat
import tarfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from jail.errors import JailError
from jail.features.images.storage import config, platforms, sizes
from jail.features.images.unpacker_confined import streams
from jail.features.images.unpacker_confined.streams import Budget, Hashed

Opener = Callable[[str], IO[bytes]]  # Opens a file of a layout, by its path there.

_OF_AN_ARCHIVE = re.compile(
    r"(blobs|[0-9a-f]{64}(\.json|\.tar|\.tar\.gz)?|sha256:[0-9a-f]{64})(/.*)?"
    r"|index\.json|manifest\.json|oci-layout|repositories"
)
_NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_MAX_NESTING = 4
_MAX_EXTRA_ENTRIES = 1000  # Before an archive's own. With more, it is a root filesystem.
_OCI, _DOCKER = "application/vnd.oci.image", "application/vnd.docker"
_CONFIG_TYPES = (None, f"{_OCI}.config.v1+json", f"{_DOCKER}.container.image.v1+json")
_MANIFEST_TYPES = (
    None,
    f"{_OCI}.index.v1+json",
    f"{_OCI}.manifest.v1+json",
    f"{_DOCKER}.distribution.manifest.list.v2+json",
    f"{_DOCKER}.distribution.manifest.v2+json",
)


class Blob(NamedTuple):
    file: IO[bytes] | None  # A source may lack a layer that is stored.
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
    if _may_be_archive(file, Budget(size, max_size)):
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


def _may_be_archive(file: IO[bytes], budget: Budget) -> bool:
    """A look at its start, which spares decompressing a root filesystem twice."""
    plain = streams.decompressed(file, streams.head_of(file))
    stream = file if plain is file else Hashed(plain, budget.spend).as_file()
    members = streams.members(streams.open_tar(stream), budget)
    names = (os.path.normpath(each.name) for each in members)
    return any(map(_OF_AN_ARCHIVE.fullmatch, itertools.islice(names, _MAX_EXTRA_ENTRIES + 1)))


def _seekable(file: IO[bytes], budget: Budget, temporary: str) -> IO[bytes]:
    plain = streams.decompressed(file, streams.head_of(file))
    if plain is file:
        return file
    with open(temporary, "wb") as copy:
        shutil.copyfileobj(Hashed(plain, budget.spend).as_file(), copy, sizes.CHUNK)
    return open(temporary, "rb")


def _archive(file: IO[bytes], tag: str | None, budget: Budget) -> Source | None:
    file.seek(0)
    archive = streams.open_tar(file)
    index = {os.path.normpath(each.name): each for each in streams.members(archive, budget)}

    def opener(name: str) -> IO[bytes]:
        member = index.get(os.path.normpath(name))
        if member and member.issym():  # Docker stores a repeated layer once.
            member = index.get(os.path.normpath(f"{os.path.dirname(name)}/{member.linkname}"))
        elif member and member.islnk():
            member = index.get(os.path.normpath(member.linkname))
        if not (member and member.isreg()):
            raise FileNotFoundError(errno.ENOENT, "not in the archive", name)
        return tarfile.ExFileObject(archive, member)

    if "manifest.json" in index and _is_dockers(opener):
        return _layout(opener, tag, False)
    if "oci-layout" in index:
        return _layout(opener, tag, True)
    if "manifest.json" in index and all(map(_OF_AN_ARCHIVE.fullmatch, index.keys() - {"."})):
        raise JailError("its manifest is malformed")
    return None


def _is_dockers(opener: Opener) -> bool:
    """A root filesystem or an OCI archive may have a manifest.json of another kind."""
    with contextlib.suppress(JailError, FileNotFoundError):
        match _json(opener, "manifest.json"):
            case [{"Config": _, "Layers": _}, *_]:
                return True
    return False


def _layout(opener: Opener, tag: str | None, is_oci: bool) -> Source:
    try:
        return _oci(opener, tag) if is_oci else _docker(opener, tag)
    except (AttributeError, KeyError, TypeError):
        raise JailError("its manifest is malformed") from None
    except FileNotFoundError as error:
        raise JailError(f"it lacks {os.path.basename(error.filename):.200}") from None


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
    blobs = {}
    for name, digest in set(layers):
        try:
            blobs[name] = Blob(file := opener(name), digest, _size(file))
        except FileNotFoundError:
            blobs[name] = Blob(None, digest, 0)
    return [blobs[name] for name, _ in layers]


def _oci(opener: Opener, tag: str | None) -> Source:
    def tags(entry: Any) -> list[str]:
        annotations = entry.get("annotations") or {}
        return [annotations[key] for key in _NAME_ANNOTATIONS if key in annotations]

    entries = _tagged(_images(_json(opener, "index.json")), tags, tag)
    for _ in range(_MAX_NESTING):
        entries = _for_this_machine(entries)
        # One tag may stand on a manifest for each variant.
        alike = len({str(tags(e)) for e in entries}) == 1 and all(
            e.get("platform") for e in entries
        )
        if len({e["digest"] for e in entries}) > 1 and any(map(tags, entries)) and not alike:
            raise _several([name for entry in entries for name in tags(entry)])
        if len({entry["digest"] for entry in entries if not entry.get("platform")}) > 1:
            raise JailError("it holds several images, and none has a tag to choose it by")
        manifest = _described(opener, entries[0])  # OCI says the first that can run.
        if "manifests" not in manifest:
            if (kind := manifest["config"].get("mediaType")) not in _CONFIG_TYPES:
                raise JailError(f"it holds no container image, but {kind!s:.200}")
            layers = [(_blob_name(each), each["digest"]) for each in manifest["layers"] or []]
            facts = _described(opener, manifest["config"])
            config.parse(facts)  # Before the layers, which another machine's image may lack.
            return Source(facts, _blobs(opener, layers))
        entries = _images(manifest)
    raise JailError(f"its indexes are nested more than {_MAX_NESTING} deep")


def _images(index: Any) -> list[Any]:
    """OCI has readers pass over the entries of other kinds, such as signatures."""
    return [
        entry
        for entry in index["manifests"] or []
        if entry.get("mediaType") in _MANIFEST_TYPES and entry.get("artifactType") in _CONFIG_TYPES
    ]


def _for_this_machine(entries: list[Any]) -> list[Any]:
    if not entries:
        raise JailError("it holds no image")
    if native := [entry for entry in entries if platforms.runs_here(entry.get("platform") or {})]:
        return native
    names = (platforms.name(entry["platform"]) for entry in entries)
    raise platforms.foreign(", ".join(dict.fromkeys(names)))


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
