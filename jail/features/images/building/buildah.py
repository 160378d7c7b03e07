"""buildah's command lines, on a store that only this build has."""

import collections
import json
import os
import re
import resource
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jail.errors import JailError, SetupError
from jail.features.images.building import steps
from jail.features.images.building.sandbox import LINES_KEPT, Ran, Sandbox
from jail.features.images.storage import layers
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
_MAY_NAME_A_STAGE = re.compile(r"[\w.-]+")
# About a store that goes with the build.
_CHATTER = re.compile(
    r"Getting image source signatures|Copying (blob|config) sha256:\w+|Storing signatures"
    r"|Writing manifest to image destination|--> [0-9a-f]+|Successfully tagged localhost/jail\S+"
)
_RUNTIME, _STEPS = "/jail/crun", "/jail/steps.py"
_RUNTIME_TEXT = """#!/bin/sh
case " $* " in *" create "* | *" delete "*) {steps} "$@" || exit; esac
exec {crun} "$@"
"""
_SETTINGS = {
    "/etc/containers/containers.conf": '[engine]\ncgroup_manager = "cgroupfs"\n',
    "/etc/containers/mounts.conf": "",  # Red Hat's would give each step the host's subscriptions.
}
_STORE = ("--storage-driver=overlay", "--root=/store", "--runroot=/run/store")


class Recipe(NamedTuple):
    context: str  # On the host, with no link in it.
    file: str  # As buildah sees it.
    beside: dict[str, str]  # The host's path for each file that it sees outside the context.
    build_args: Sequence[tuple[str, str]]
    target: str | None


class Base(NamedTuple):
    directory: str  # On the host.
    transport: str  # buildah's word for the directory's format.


def program(name: str, purpose: str) -> str:
    """A confined build has only the system's directories."""
    draft = programs.outside_a_plan()
    for _, found in programs.which(draft, name, programs.trusted_path(draft)):
        if any(within(found.path, each) for each in system.DIRECTORIES):
            return found.path
    raise SetupError(
        f"{purpose} needs {name}, and none is among the system's programs; "
        f"install it: `sudo apt-get install {name}`, or your distribution's equivalent"
    )


def missing_image(line: str) -> str | None:
    match = _MISSING.fullmatch(line)
    return match and (match[1] or match[2])


def refusal(lines: list[str]) -> str | None:
    """Why the program around a RUN step has failed it, if it has."""
    return next(filter(None, (line.partition(steps.REFUSAL)[2] for line in lines)), None)


class Buildah:
    def __init__(self, sandbox: Sandbox, work: str, recipe: Recipe) -> None:
        self._sandbox, self._work, self._recipe = sandbox, work, recipe
        self._program, crun, python = (
            program(n, "a build") for n in ("buildah", "crun", "python3")
        )
        self._steps = [python, "-I", "-S", _STEPS, json.dumps(layers.ACL_COPIES)]
        with open(runtime := f"{work}/runtime", "x") as file:
            file.write(_RUNTIME_TEXT.format(steps=shlex.join(self._steps), crun=crun))
        os.chmod(runtime, 0o755)
        self._runtime_files = {_RUNTIME: runtime, _STEPS: os.path.realpath(steps.__file__)}
        self._contexts: dict[str, tuple[str, Base]] = {}  # With its word, by the path inside.
        self._writable = {path: f"{work}/own{path}" for path in _WRITABLE}
        for directory in self._writable.values():
            os.makedirs(directory)

    def provide(self, word: str, base: Base) -> None:
        """From now on `word`, in the Dockerfile, means this image.

        A tag in buildah's store would not always do, since `app` also finds `team/app`. Nor would
        --build-context, which takes the place of a stage with that name.
        """
        if _MAY_NAME_A_STAGE.fullmatch(word):
            words = ["pull", "--quiet", f"{base.transport}:/jail-base"]
            pulled = self._quietly(words, {"/jail-base": base.directory}, {})
            self._quietly(["tag", "--", pulled.last_line, word], {}, {})
        else:
            self._contexts[f"/jail-base-{len(self._contexts)}"] = word, base

    def build(self) -> Ran:
        told = collections.deque[str](maxlen=LINES_KEPT)

        def tell(line: str) -> None:
            if not _CHATTER.fullmatch(line):
                for inside, (word, base) in reversed(self._contexts.items()):
                    line = line.replace(f"{base.transport}:{inside}", word)
                told.append(line)
                if not missing_image(line):
                    self._sandbox.on_line(line)

        return self._build(tell)._replace(last_lines=list(told))

    def word_of_failed_from(self) -> str | None:
        """As the Dockerfile has it, such as `${BASE}`. buildah 1.28 matches a context with that."""
        words, stage = {}, 0

        def listen(line: str) -> None:
            nonlocal stage
            if found := _BASE_OF_STAGE.search(line):
                words[int(found[1])] = found[2].replace(r"\\\"", '"')
            elif found := _STAGE_BEGINS.match(line):
                stage = int(found[1]) - 1

        self._build(listen, "--log-level=debug")
        return words.get(stage)

    def _build(self, on_line: Callable[[str], object], *more: str) -> Ran:
        recipe, most_files = self._recipe, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        # With --layers a second try repeats no step. Only Docker's format has SHELL.
        words = ["build", "--layers", "--pull=never", "--format=docker", f"--tag={_BUILT}"]
        words += ["--isolation=oci", f"--runtime={_RUNTIME}", "--identity-label=false"]
        words += ["--network=host", "--uts=host", f"--dns={system.RESOLVER.split()[1]}"]
        words += [f"--ulimit=nofile={most_files}:{most_files}", f"--file={recipe.file}"]
        words += (f"--build-arg={name}={value}" for name, value in recipe.build_args)
        words += [f"--target={recipe.target}"] if recipe.target else []
        shown = recipe.beside | self._runtime_files
        for inside, (word, base) in self._contexts.items():
            shown[inside] = base.directory
            words.append(f"--build-context={word}=docker-image://{base.transport}:{inside}")
        return self._sandbox._replace(on_line=on_line).run(
            [self._program, *_STORE, *more, *words, CONTEXT],
            writable=self._writable,
            read_only=shown,
            context=recipe.context,
            variables=recipe.build_args,
            files=_SETTINGS,
        )

    def check_acls(self) -> None:
        """Of the layers that no RUN step has followed."""
        quiet = self._sandbox._replace(on_line=lambda _: None)
        ran = quiet.run(self._steps, writable=self._writable, read_only=self._runtime_files)
        if ran.exit_code:
            raise JailError(ran.last_line.removeprefix(steps.REFUSAL))

    def push(self) -> str:
        """Returns an archive of the image. It is hostile, but nothing writes to it any more."""
        os.mkdir(built := f"{self._work}/built")
        # buildah leaves HEALTHCHECK, SHELL and ONBUILD out of an OCI layout.
        words = ["push", "--quiet", _BUILT, "docker-archive:/built/image.tar"]
        self._quietly(words, {}, {"/built": built})
        return f"{built}/image.tar"

    def _quietly(self, words: list[str], to_read: dict[str, str], to_write: dict[str, str]) -> Ran:
        ran = self._sandbox._replace(on_line=lambda _: None).run(
            [self._program, *_STORE, *words],
            writable=self._writable | to_write,
            read_only=to_read,
            files=_SETTINGS,
        )
        if ran.exit_code:
            raise JailError(f"buildah {words[0]} failed: {ran.last_line}")
        return ran
