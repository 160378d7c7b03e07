"""buildah's command lines, on a store that only this build has."""

import os
import re
import resource
from collections.abc import Callable, Mapping, Sequence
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
_STAGE_BEGINS = re.compile(r"\[(\d{1,6})/\d+\] STEP 1/")
_BASE_OF_STAGE = re.compile(r'base for stage (\d{1,6}): \\"(\S+)\\"')
_BASE = re.compile(r"oci:(/jail-base-\d+)")
# About a store that goes with the build.
_CHATTER = re.compile(
    r"Getting image source signatures|Copying (blob|config) sha256:\w+|Storing signatures"
    r"|Writing manifest to image destination|--> [0-9a-f]+|Successfully tagged localhost/jail\S+"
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
    file: str  # As buildah sees it.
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
    def __init__(self, sandbox: Sandbox, work: str, recipe: Recipe) -> None:
        self._sandbox, self._work, self._recipe = sandbox, work, recipe
        self._program, self._runtime = (program(name, "a build") for name in ("buildah", "crun"))
        self._writable = {path: f"{work}/own{path}" for path in _WRITABLE}
        for directory in self._writable.values():
            os.makedirs(directory)

    def build(self, layouts: Mapping[str, str]) -> Ran:
        """`layouts` has a directory of the host's for each word that names an image."""
        names = {_base_path(number): name for number, name in enumerate(layouts)}

        def tell(line: str) -> None:
            if not (missing_image(line) or _CHATTER.fullmatch(line)):
                self._sandbox.on_line(_BASE.sub(lambda found: names.get(found[1], found[0]), line))

        return self._build(layouts, tell)

    def word_of_failed_from(self, layouts: Mapping[str, str]) -> str | None:
        """As the Dockerfile has it, such as `${BASE}`. buildah 1.28 looks in `layouts` for that."""
        words, stage = {}, 0

        def listen(line: str) -> None:
            nonlocal stage
            if found := _BASE_OF_STAGE.search(line):
                words[int(found[1])] = found[2].replace(r"\\\"", '"')
            elif found := _STAGE_BEGINS.match(line):
                stage = int(found[1]) - 1

        self._build(layouts, listen, "--log-level=debug")
        return words.get(stage)

    def _build(
        self, layouts: Mapping[str, str], on_line: Callable[[str], object], *more: str
    ) -> Ran:
        recipe, most_files = self._recipe, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        # With --layers a second try repeats no step. Only Docker's format has SHELL.
        words = ["build", "--layers", "--pull=never", "--format=docker", f"--tag={_BUILT}"]
        words += ["--isolation=oci", f"--runtime={self._runtime}", "--identity-label=false"]
        words += ["--network=host", "--uts=host", f"--dns={system.RESOLVER.split()[1]}"]
        words += [f"--ulimit=nofile={most_files}:{most_files}", f"--file={recipe.file}"]
        words += (f"--build-arg={name}={value}" for name, value in recipe.build_args)
        words += [f"--target={recipe.target}"] if recipe.target else []
        shown = dict(recipe.beside)
        # Not by tags in its store, where `app` would also find `team/app`.
        for number, (word, layout) in enumerate(layouts.items()):
            shown[inside := _base_path(number)] = layout
            words.append(f"--build-context={word}=docker-image://oci:{inside}")
        return self._sandbox._replace(on_line=on_line).run(
            [self._program, *more, *words, CONTEXT],
            writable=self._writable,
            read_only=shown,
            context=recipe.context,
            variables=recipe.build_args,
            files=_SETTINGS,
        )

    def push(self) -> str:
        """Returns a layout of the built image. It is hostile, but nothing writes to it any more."""
        os.mkdir(layout := f"{self._work}/built")
        ran = self._sandbox._replace(on_line=lambda _: None).run(
            [self._program, "push", "--quiet", "--disable-compression", _BUILT, "oci:/built:it"],
            writable=self._writable | {"/built": layout},
            files=_SETTINGS,
        )
        if ran.exit_code:
            raise JailError(f"buildah did not write the image: {ran.last_line}")
        return layout


def _base_path(number: int) -> str:
    return f"/jail-base-{number}"
