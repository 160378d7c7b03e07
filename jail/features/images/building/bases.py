"""The images that a Dockerfile names. Each becomes a directory, which buildah may read."""

import contextlib
import json
import os
from typing import Any

from jail.errors import JailError, ProfileError
from jail.features.images.api import exporting, fetching
from jail.features.images.building import buildah
from jail.features.images.building.sandbox import BuildError, Sandbox
from jail.features.images.storage import changes, config, store
from jail.features.images.storage.store import Image


class Bases(contextlib.ExitStack):
    """It keeps those of jail's own in the store until it is closed."""

    def __init__(self, state_dir: str, work: str, sandbox: Sandbox) -> None:
        super().__init__()
        self._state_dir, self._work, self._sandbox = state_dir, work, sandbox
        self._own: list[tuple[Image, list[str]]] = []  # Each with the digests of its layers.

    def prepare(self, name: str) -> buildah.Base:
        if not store.NAME.fullmatch(name):
            raise JailError(f"{name!r:.250} cannot name an image")
        os.makedirs(layout := f"{self._work}/bases/{os.urandom(8).hex()}")
        if hold := self._hold(name):
            self._sandbox.on_line(f"jail: {name} is your image {hold.image.name}")
            self.enter_context(hold)
            exporting.write_layout(hold.image, layout, compress=False, copy_acls=True)
            self._own.append((hold.image, _diff_ids(layout)))
            return buildah.Base(layout, "oci")
        self._fetch(name, layout)
        return buildah.Base(layout, "dir")  # In the registry's own format.

    def beneath(self, built: list[str]) -> tuple[Image | None, int]:
        """The stored image that a built one lies on, if any, and how many layers that accounts for.

        `built` are the digests of its layers. A build that lies about them gets only an image
        that it could read anyway.
        """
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
            [*words, source, "dir:/base"],
            writable={"/base": layout, "/tmp": scratch, "/var": scratch},
        )
        if ran.exit_code:
            said = ran.last_line.split("level=fatal msg=")[-1]
            raise BuildError("\n".join([lack, *(ran.notes or [f"skopeo failed: {said}"])]))


def _other_spelling(name: str) -> str:
    return name.removesuffix(":latest") if name.endswith(":latest") else f"{name}:latest"


def _diff_ids(layout: str) -> list[str]:
    """Of the one image in a layout that jail wrote."""

    def read(path: str) -> Any:
        with open(f"{layout}/{path.replace('sha256:', 'blobs/sha256/')}") as file:
            return json.load(file)

    manifest = read(read("index.json")["manifests"][0]["digest"])
    return config.parse(read(manifest["config"]["digest"])).diff_ids
