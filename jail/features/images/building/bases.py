"""The images that a Dockerfile names. Each becomes an OCI layout, which buildah may read."""

import contextlib
import os

from jail.errors import JailError, ProfileError
from jail.features.images.api import exporting, fetching
from jail.features.images.building import buildah
from jail.features.images.building.sandbox import BuildError, Sandbox
from jail.features.images.storage import changes, store

MOST = 32


class Bases(contextlib.ExitStack):
    """It keeps those of jail's own in the store until it is closed."""

    def __init__(self, state_dir: str, work: str, sandbox: Sandbox) -> None:
        super().__init__()
        self._state_dir, self._work, self._sandbox = state_dir, work, sandbox
        self.layouts: dict[str, str] = {}  # By the name in the Dockerfile.

    def add(self, name: str) -> None:
        if len(self.layouts) >= MOST:
            raise JailError(f"it names more than {MOST} images, the limit")
        if not store.NAME.fullmatch(name):
            raise JailError(f"{name!r:.250} cannot name an image")
        os.makedirs(layout := f"{self._work}/bases/{len(self.layouts)}")
        if hold := self._hold(name):
            self._sandbox.on_line(f"jail: {name} is your image {hold.image.name}")
            exporting.write_layout(self.enter_context(hold).image, layout)
        else:
            self._fetch(name, layout)
        self.layouts[name] = layout

    def _hold(self, name: str) -> changes.Hold | None:
        """As for a container engine, a name without a tag and its `latest` are one image."""
        for spelling in filter(store.NAME.fullmatch, (name, _other_spelling(name))):
            with contextlib.suppress(ProfileError):
                return changes.Hold(self._state_dir, store.find(self._state_dir, spelling))
        return None

    def _fetch(self, name: str, layout: str) -> None:
        """skopeo is confined as buildah is: it has no login, and reaches only the named hosts."""
        source = f"docker://{_without_tag(name) if '@' in name else name}"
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


def _without_tag(name: str) -> str:
    """skopeo refuses a tag beside a digest, which alone counts."""
    before, _, digest = name.partition("@")
    directory, slash, last = before.rpartition("/")
    return f"{directory}{slash}{last.partition(':')[0]}@{digest}"
