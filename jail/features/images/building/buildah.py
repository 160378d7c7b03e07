"""buildah's command lines, on a store that only this build has."""

import os
import re
import resource
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jail.errors import JailError, SetupError
from jail.features.images.building.sandbox import Ran, Sandbox
from jail.plan import programs, system
from jail.plan.rules import within

CONTEXT = "/context"
_BUILT = "localhost/jail/built"
_WRITABLE = ("/store", "/run", "/tmp", "/var/tmp", "/var/lib", "/var/cache")
# Its words for an image that FROM, COPY --from or RUN --mount names, and its store lacks.
_MISSING = re.compile(
    r"(?i:error):? (?:creating build container: (\S+): image not known"
    r"|.*from=(\S+): no stage or image found with that name)"
)
_SETTINGS = {
    "/etc/containers/containers.conf": '[engine]\ncgroup_manager = "cgroupfs"\n',
    "/etc/containers/mounts.conf": "",  # Red Hat's would give each step the host's subscriptions.
    "/etc/containers/storage.conf": (
        '[storage]\ndriver = "overlay"\ngraphroot = "/store"\nrunroot = "/run/store"\n'
    ),
}


class Recipe(NamedTuple):
    context: str  # On the host, with no link in it.
    file: str | None  # As buildah sees it.
    beside: dict[str, str]  # The host's path for each file that it sees outside the context.
    build_args: Sequence[tuple[str, str]]
    target: str | None


def program(name: str, purpose: str) -> str:
    """A confined build has only the system's directories."""
    found = programs.host_program(name)
    if found is None or not any(within(found, each) for each in system.DIRECTORIES):
        raise SetupError(
            f"{purpose} needs {name}, and none is among the system's programs; "
            f"install it: `sudo apt-get install {name}`, or your distribution's equivalent"
        )
    return found


def missing_image(line: str) -> str | None:
    match = _MISSING.fullmatch(line)
    return match and (match[1] or match[2])


class Buildah:
    def __init__(self, sandbox: Sandbox, work: str) -> None:
        self._sandbox, self._work = sandbox, work
        self._program, self._runtime = (program(name, "a build") for name in ("buildah", "crun"))
        self._writable = {path: f"{work}/own{path}" for path in _WRITABLE}
        for directory in self._writable.values():
            os.makedirs(directory)

    def build(self, recipe: Recipe, layouts: Mapping[str, str]) -> Ran:
        """`layouts` has a directory of the host's for each image that the Dockerfile names."""
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        # With --layers a second try repeats no step. Only Docker's format has SHELL.
        words = ["build", "--layers", "--pull=never", "--format=docker", f"--tag={_BUILT}"]
        words += ["--isolation=oci", f"--runtime={self._runtime}", "--identity-label=false"]
        words += ["--network=host", "--uts=host", f"--dns={system.RESOLVER.split()[1]}"]
        words += [f"--ulimit=nofile={most_files}:{most_files}"]
        words += (f"--build-arg={name}={value}" for name, value in recipe.build_args)
        words += [f"--file={recipe.file}"] if recipe.file else []
        words += [f"--target={recipe.target}"] if recipe.target else []
        shown, names = dict(recipe.beside), {}
        for number, (name, layout) in enumerate(layouts.items()):
            shown[inside := f"/bases/{number:03}"] = layout
            names[f"oci:{inside}"] = name
            words.append(f"--build-context={name}=docker-image://oci:{inside}")

        def tell(line: str) -> None:
            if not missing_image(line):
                self._sandbox.on_line(
                    re.sub(r"oci:/bases/\d+", lambda m: names.get(m[0], ""), line)
                )

        return self._sandbox._replace(on_line=tell).run(
            [self._program, *words, CONTEXT],
            writable=self._writable,
            read_only=shown,
            context=recipe.context,
            files=_SETTINGS,
        )

    def tag(self, layout: str, name: str) -> None:
        """Put an image in its store, where it looks for a name that an ARG has made."""
        pulled = self._quietly(["pull", "--quiet", "oci:/base"], read_only={"/base": layout})
        self._quietly(["tag", "--", pulled.last_line, name])

    def push(self) -> str:
        """Returns a layout of the built image. It is hostile, but nothing writes to it any more."""
        os.mkdir(layout := f"{self._work}/built")
        words = ["push", "--quiet", "--disable-compression", _BUILT, "oci:/built:latest"]
        self._quietly(words, writable={"/built": layout})
        return layout

    def _quietly(
        self,
        words: list[str],
        read_only: Mapping[str, str] | None = None,
        writable: Mapping[str, str] | None = None,
    ) -> Ran:
        ran = self._sandbox._replace(on_line=lambda _: None).run(
            [self._program, *words],
            writable={**self._writable, **(writable or {})},
            read_only=read_only,
            files=_SETTINGS,
        )
        if ran.exit_code:
            raise JailError(f"buildah {words[0]} failed: {ran.last_line}")
        return ran
