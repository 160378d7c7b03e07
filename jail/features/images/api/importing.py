"""`jail.import_image` and `jail.images`."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

from jail import places
from jail.errors import JailError, ProfileError, SetupError, host_failures
from jail.features.images.api import confinement, fetching
from jail.features.images.storage import changes, sizes, store
from jail.features.images.storage.config import Config
from jail.features.images.storage.store import Image
from jail.plan import grants, programs, secrets
from jail.plan.rules import Access, within
from jail.policy import schema, values

OnProgress = Callable[[str, int, int | None], object]  # The step, bytes done, bytes in all.

_LOCAL_TRANSPORTS = ("oci:", "oci-archive:", "docker-archive:")
# Without docker://, only what could hardly be a mistyped path goes to a registry.
_REFERENCE = re.compile(r"(localhost|[\w.-]+:\d+)/\S+|\w[\w-]*(\.[\w-]+)+/\S+[:@]\S+")


class _Local(NamedTuple):
    path: str  # With no link in it.
    tag: str | None


def images() -> list[Image]:
    """The images that have a name, in order of name."""
    state_dir, found = places.state_dir(), []
    with host_failures("list the images"):
        for name in store.names(state_dir):
            with contextlib.suppress(ProfileError):  # It has just been removed.
                found.append(store.find(state_dir, name))
    return found


def import_image(
    source: str | os.PathLike[str],
    name: str,
    *,
    max_size: int | str | None = None,
    on_progress: OnProgress | None = None,
) -> Image:
    """Store an image under `name`, in place of any that had that name.

    `source` is a directory, a root filesystem tarball, an OCI layout or archive, what `docker save`
    wrote, or `docker://` and a registry's reference. `max_size` replaces the limit on what it may
    unpack to. `on_progress(step, done, total)` is told bytes; `total` may be None.
    """
    store.checked_name(name)
    given = schema.checked(values.path, source, "source")
    if max_size is not None:
        max_size = schema.checked(values.size(1 << 20), max_size, "max_size") or sys.maxsize
    assert not isinstance(max_size, str)
    secrets.refuse_planted_state(programs.outside_a_plan())
    state_dir = os.path.realpath(places.state_dir())
    with host_failures(f"import {name}"):
        found = _locate(given)
        try:
            with changes.work_directory(state_dir) as work:
                _Import(state_dir, work, name, max_size, on_progress).run(found)
        except (SetupError, ProfileError):
            raise
        except JailError as error:
            raise JailError(f"cannot import {given}: {error}") from None
        return store.find(places.state_dir(), name)


def _locate(given: str) -> _Local | str:
    """A path and a tag, or a registry's reference, or "-"."""
    if given == "-" or given.startswith("docker://"):
        return given
    path = os.path.expanduser(given)
    if not os.path.lexists(path) and path.startswith(_LOCAL_TRANSPORTS):
        path = path.partition(":")[2]
    if os.path.lexists(path):
        return _Local(real_path(path), None)
    before, _, tag = path.partition(":")
    if tag and os.path.lexists(before):
        return _Local(real_path(before), tag)
    if _REFERENCE.fullmatch(given):
        return f"docker://{given}"
    raise ProfileError(f"{given} does not exist; for an image in a registry, put docker:// first")


def real_path(path: str, doing: str = "import") -> str:
    """Jails will read what it holds, so it is judged as a grant is."""
    draft = programs.outside_a_plan()
    found = draft.host.resolve(path if os.path.isabs(path) else f"{os.getcwd()}/{path}")
    grants.refuse_planted(draft, found, path)
    if not (found.is_file or found.is_dir):
        raise ProfileError(f"{path} is neither a file nor a directory; `-` reads standard input")
    problem = grants.exposure(draft, found, draft.host.account(None), Access.READ)
    if any(within(draft.host.resolve(state).path, found.path) for state in draft.host.state_dirs):
        problem = problem or "it holds jail's own state"
    if problem:
        raise ProfileError(f"refusing to {doing} {found.path}: {problem}")
    return found.path


class _Import(NamedTuple):
    state_dir: str
    work: str
    name: str
    max_size: int | None
    on_progress: OnProgress | None

    def run(self, source: _Local | str) -> None:
        limit = sizes.largest_source(self.max_size)
        path, tag = source if isinstance(source, _Local) else (f"{self.work}/source.tar", None)
        if source == "-":
            fetching.save(sys.stdin.buffer, path, limit, self._reporter("reading"))
        elif isinstance(source, str):
            if self._name_if_stored(fetching.remote_config(source, self.work)):
                return
            path = fetching.download(source, self.work, limit, self._reporter("fetching"))
        elif os.path.isdir(path) and not os.path.lexists(f"{path}/oci-layout"):
            path = fetching.pack(path, self.work, limit, self._reporter("reading"))
        os.mkdir(unpacked := f"{self.work}/unpacked", 0o700)
        with confinement.started(path, tag, self.max_size, unpacked) as unpacker:
            config = unpacker.config()
            if self._name_if_stored(config):
                return
            unpacker.unpack(self._reporter("unpacking"))
        if os.path.islink(files := f"{unpacked}/files") or not os.path.isdir(files):
            raise JailError("the unpacker left no directory")
        settings = self._image(config)._replace(layers=())
        changes.add(self.state_dir, files, settings, self.name, key=config.key).release()

    def _reporter(self, step: str) -> Callable[..., None]:
        def report(done: int, total: int | None = None) -> None:
            if self.on_progress:
                self.on_progress(step, done, total)

        return report

    def _image(self, config: Config) -> Image:
        layer = store.layer_path(self.state_dir, config.key)
        return Image(self.name, "", (layer,), config.env, config.working_dir, 0, 0)

    def _name_if_stored(self, config: Config) -> bool:
        hold = changes.add_stored(self.state_dir, self._image(config), self.name)
        if hold:
            hold.release()
        return hold is not None
