"""The images that a Dockerfile names. Each becomes an OCI layout, which buildah may read."""

import contextlib
import os
import stat
from typing import Any

from jail.errors import JailError, ProfileError
from jail.features.images.api import exporting, fetching
from jail.features.images.building import buildah
from jail.features.images.building.sandbox import BuildError, Sandbox
from jail.features.images.storage import changes, config, store
from jail.features.images.storage.store import Image
from jail.linux import mounts
from jail.linux.descriptors import closing


class Bases(contextlib.ExitStack):
    """It keeps those of jail's own in the store until it is closed."""

    def __init__(self, state_dir: str, work: str, sandbox: Sandbox) -> None:
        super().__init__()
        self._state_dir, self._work, self._sandbox = state_dir, work, sandbox
        self._own: list[tuple[Image, list[str]]] = []  # Each with the digests of its layers.

    def layout_of(self, name: str) -> str:
        if not store.NAME.fullmatch(name):
            raise JailError(f"{name!r:.250} cannot name an image")
        os.makedirs(layout := f"{self._work}/bases/{os.urandom(8).hex()}")
        if hold := self._hold(name):
            self._sandbox.on_line(f"jail: {name} is your image {hold.image.name}")
            exporting.write_layout(self.enter_context(hold).image, layout)
            self._own.append((hold.image, _diff_ids(layout)))
        else:
            self._fetch(name, layout)
        return layout

    def beneath(self, layout: str) -> tuple[Image | None, int]:
        """The stored image that a built one lies on, if any, and how many layers that accounts for.

        A build that lies about this gets only an image that it could read anyway.
        """
        built = _diff_ids(layout)
        fitting = ((image, len(ids)) for image, ids in self._own if built[: len(ids)] == ids)
        return max(fitting, key=lambda each: each[1], default=(None, 0))

    def _hold(self, name: str) -> changes.Hold | None:
        """As for a container engine, a name without a tag and its `latest` are one image."""
        for spelling in filter(store.NAME.fullmatch, (name, _other_spelling(name))):
            with contextlib.suppress(ProfileError):
                return changes.Hold(self._state_dir, store.find(self._state_dir, spelling))
        return None

    def _fetch(self, name: str, layout: str) -> None:
        """skopeo is confined as buildah is: it has no login, and reaches only the named hosts."""
        source = fetching.for_skopeo(f"docker://{name}")
        lack = (
            f"there is no image {name}; add it with `jail images import {source} --name {name}`, "
            "or name its registry's hosts with --allow-host"
        )
        if not self._sandbox.request.profile.allow_hosts:
            raise JailError(lack)
        self._sandbox.on_line(f"jail: {name} is none of your images, so it is fetched")
        words = [buildah.program("skopeo", f"fetching {name}"), "copy", "--remove-signatures"]
        words += ["--src-tls-verify=false"] if fetching.LOOPBACK.match(source) else []
        os.mkdir(scratch := f"{layout}.tmp")
        ran = self._sandbox.run(
            [*words, source, "oci:/base:latest"],
            writable={"/base": layout, "/tmp": scratch, "/var": scratch},
        )
        if ran.exit_code:
            said = ran.last_line.split("level=fatal msg=")[-1]
            raise BuildError("\n".join([lack, *(ran.notes or [f"skopeo failed: {said}"])]))


def _other_spelling(name: str) -> str:
    return name.removesuffix(":latest") if name.endswith(":latest") else f"{name}:latest"


def _diff_ids(layout: str) -> list[str]:
    """Of the one image in a layout."""

    def blob(descriptor: Any) -> Any:
        name = config.checked_digest(descriptor["digest"]).replace(":", "/")
        return _json(f"{layout}/blobs/{name}")

    try:
        manifest = blob(_json(f"{layout}/index.json")["manifests"][0])
        return config.parse(blob(manifest["config"])).diff_ids
    except (LookupError, TypeError, OSError):
        raise JailError("buildah wrote a malformed image") from None


def _json(path: str) -> Any:
    """The build may have left a link or a FIFO in its place."""
    with closing(mounts.open_path(path)) as fd:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise TypeError(path)
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            return config.loads(file.read(config.MAX_JSON + 1), "a description of the image")
