"""`jail.import_image` and `jail.images`."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jail import places
from jail.errors import JailError, ProfileError, SetupError, host_failures
from jail.features.images import calling
from jail.features.images.api import confinement, fetching, shell_form, stacking
from jail.features.images.storage import chain, changes, copying, layers, rights, sizes, store
from jail.features.images.storage.config import Config
from jail.features.images.storage.store import Image
from jail.linux.descriptors import closing
from jail.plan import grants, programs, secrets
from jail.plan.rules import Access, within
from jail.policy import schema, values

OnProgress = Callable[[str, int, int | None], object]  # The step, bytes done, bytes in all.
# Is given the digests of an image's layers. Returns a stored image, which the caller holds, and how
# many of the lowest that stands in for. Those are not read.
Beneath = Callable[[list[str]], tuple[Image | None, int]]
# Is given the source's configuration before any layer is unpacked, and returns the one to store.
_Adopt = Callable[[Config], Config]

_LOCAL_TRANSPORTS = ("oci:", "oci-archive:", "docker-archive:")
# Without docker://, only what could hardly be a mistyped path goes to a registry.
_REFERENCE = re.compile(r"(localhost|[\w.-]+:\d+)/\S+|\w[\w-]*(\.[\w-]+)+/\S+[:@]\S+")
_DEEPEST_BASE = chain.MOST_APART + 10  # A jail can mount only a few layers more.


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
    given, limit = schema.checked(values.path, source, "source"), _checked_size(max_size)
    secrets.refuse_planted_state(programs.outside_a_plan())
    with host_failures(f"import {name}"):
        found = _locate(given)
        try:
            with _importing(name, limit, on_progress) as work:
                work.run(found)
        except (SetupError, ProfileError):
            raise
        except JailError as error:
            raise JailError(f"cannot import {given}: {error}") from None
        return store.find(places.state_dir(), name)


def import_built(
    source: str, name: str, beneath: Beneath, *, max_size: int | str | None = None
) -> Image:
    """Store what a build has made. It is still hostile.

    `source` is an absolute path with no link in it. It is not judged as a grant, so it may lie in a
    `work_directory`.
    """
    store.checked_name(name)
    with host_failures(f"import {name}"):
        with _importing(name, _checked_size(max_size), None) as work:

            def adopt(config: Config) -> Config:
                work.build_on(*beneath(config.diff_ids))
                return shell_form.corrected(config)

            work.unpack(source, None, adopt)
        return store.find(places.state_dir(), name)


def _checked_size(max_size: int | str | None) -> int | None:
    if max_size is None:
        return None
    return int(schema.checked(values.size(1 << 20), max_size, "max_size") or sys.maxsize)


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


@contextlib.contextmanager
def _importing(
    name: str, max_size: int | None, on_progress: OnProgress | None
) -> Iterator["_Import"]:
    state_dir = os.path.realpath(places.state_dir())
    with changes.work_directory(state_dir) as work, contextlib.ExitStack() as holds:
        yield _Import(state_dir, work, holds, name, max_size, on_progress)


class _Import:
    def __init__(
        self,
        state_dir: str,
        work: str,
        holds: contextlib.ExitStack,
        name: str,
        max_size: int | None,
        on_progress: OnProgress | None,
    ) -> None:
        self._state_dir, self._work, self._holds = state_dir, work, holds
        self._name, self._max_size, self._on_progress = name, max_size, on_progress
        self._tools = rights.tools()
        self._ids = self._tools.id_maps.ranges if self._tools.id_maps else None
        self._base, self._skip = Image(None, "", (), (), None, 0, 0), 0

    def build_on(self, base: Image | None, skip: int) -> None:
        if base is None:
            return
        store.check_ids(base, self._ids)
        base = store.read(self._state_dir, base.digest)  # With no link in its layers' paths.
        if len(base.layers) >= _DEEPEST_BASE:
            newest, kept = base.layers[: -chain.MOST_APART], base.layers[-chain.MOST_APART :]
            calling.call(copying.merge, newest, kept, merged := f"{self._work}/merged")
            hold = changes.add(self._state_dir, merged, base._replace(layers=kept), None)
            base = self._holds.enter_context(hold).image
        self._base, self._skip = base, skip

    def run(self, source: _Local | str) -> None:
        limit, work = sizes.largest_source(self._max_size), self._work
        path, tag = source if isinstance(source, _Local) else (f"{work}/source.tar", None)
        adopt: _Adopt = _as_it_is
        if source == "-":
            fetching.save(sys.stdin.buffer, path, limit, self._reporter("reading"))
        elif isinstance(source, str):
            config = fetching.remote_config(reference := fetching.for_skopeo(source), work)
            stored, missing = self._hold_stored(config)
            if not missing:
                self._name_it(config, stored, {})
                return
            if stored:
                fetching.spare(reference, work, missing[0].numbers.start, len(config.diff_ids))
            adopt = functools.partial(_as_in_registry, config)
            path = fetching.download(reference, work, limit, self._reporter("fetching"))
        elif os.path.isdir(path) and not os.path.lexists(f"{path}/oci-layout"):
            path = fetching.pack(path, work, limit, self._reporter("reading"), self._tools)
        self.unpack(path, tag, adopt)

    def unpack(self, path: str, tag: str | None, adopt: _Adopt) -> None:
        """No layer enters the store before the unpacker has ended, and all have been verified."""
        os.mkdir(temporary := f"{self._work}/temporary")
        bottom = self._new_layer("bottom")  # A layer with none beneath it needs no overlay.
        with contextlib.ExitStack() as stack:
            with confinement.started(
                self._tools, path, tag, self._max_size, bottom, temporary
            ) as unpacker:
                namespace = os.open(f"/proc/{unpacker.holder}/ns/user", os.O_RDONLY)
                root = rights.Root(stack.enter_context(closing(namespace)))
                config = adopt(unpacker.config())
                stored, missing = self._hold_stored(config)
                made = self._apply(unpacker, root, missing, stored, bottom)
            for layer, names_others in made.items():
                changes.describe(layer, _measure(layer, root), names_others=names_others)
        new = {link.path: layer for link, layer in zip(missing, made, strict=True)}
        self._name_it(config, stored, new)

    def _hold_stored(self, config: Config) -> tuple[list[str], list[chain.Link]]:
        """The image's layers that are stored, and those that are not. The lowest come first."""
        base = self._base.layers
        links = chain.links(self._state_dir, config.diff_ids, self._ids, base, self._skip)
        hold = changes.hold_stored(self._state_dir, [*(link.path for link in links[::-1]), *base])
        stored = self._holds.enter_context(hold).image.layers if hold else ()
        return list(stored[::-1]), links[len(stored) - len(base) :]

    def _new_layer(self, name: str) -> str:
        os.makedirs(files := f"{self._work}/{name}/files")
        os.chmod(files, 0o755)
        return files

    def _apply(
        self,
        unpacker: confinement.Unpacker,
        root: rights.Root,
        links: list[chain.Link],
        stored: list[str],
        bottom: str,
    ) -> dict[str, bool]:
        """A new layer for each link, and whether it names a user other than root."""
        made: dict[str, bool] = {}
        with contextlib.ExitStack() as stack:
            if len(links) > (0 if stored else 1):
                mount = stack.enter_context(
                    stacking.stacker(root, unpacker.holder, confinement.ROOT)
                )
            for number, link in enumerate(links):
                layer = bottom
                if beneath := [*stored, *made]:
                    os.mkdir(work := f"{self._work}/overlay-{number}")
                    mount(layer := self._new_layer(str(number)), work, beneath[::-1])
                made[layer] = unpacker.unpack(link.numbers, self._reporter("unpacking"))
        return made

    def _name_it(self, config: Config, stored: list[str], new: dict[str, str]) -> None:
        others = any(map(changes.names_others, [*stored[len(self._base.layers) :], *new.values()]))
        image = self._base._replace(
            layers=(*stored, *new)[::-1],
            env=config.env,
            working_dir=config.working_dir,
            user=config.user,
            entrypoint=config.entrypoint,
            command=config.command,
            healthcheck=config.healthcheck,
            shell=config.shell,
            on_build=config.on_build,
            ids=self._ids if others else self._base.ids,
            lost_owners=self._base.lost_owners or (others and not self._ids),
        )
        hold = changes.add_stored(self._state_dir, image, self._name, new)
        assert hold is not None, "the import holds the layers that it did not make"
        hold.release()

    def _reporter(self, step: str) -> Callable[..., None]:
        def report(done: int, total: int | None = None) -> None:
            if self._on_progress:
                self._on_progress(step, done, total)

        return report


def _as_it_is(config: Config) -> Config:
    return config


def _as_in_registry(remote: Config, fetched: Config) -> Config:
    """skopeo's copy lacks what only Docker's format has."""
    if remote.diff_ids != fetched.diff_ids:
        raise JailError("it changed in the registry while it was fetched; try again")
    return remote


def _measure(layer: str, root: rights.Root) -> int:
    """Its bytes on disk. Links let a layer be deeper than any path in its source."""
    if root.run("find", layer, "-mindepth", str(layers.MAX_DEPTH + 1), "-print", "-quit").stdout:
        raise JailError(f"its files lie more than {layers.MAX_DEPTH} deep, the limit for an image")
    return int(root.run("du", "-sk", "--", layer).stdout.partition(b"\t")[0] or 0) * 1024
