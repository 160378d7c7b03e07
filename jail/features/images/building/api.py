"""`jail.build_image`."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from jail import places
from jail.errors import JailError, ProfileError, SetupError, host_failures
from jail.features.images import subordinate
from jail.features.images.api import importing
from jail.features.images.building import buildah
from jail.features.images.building.bases import Bases
from jail.features.images.building.buildah import Buildah, Recipe
from jail.features.images.building.limits import Limits
from jail.features.images.building.sandbox import BuildError, Sandbox
from jail.features.images.storage import changes, store
from jail.features.images.storage.store import Image
from jail.plan import programs, secrets
from jail.plan.rules import within
from jail.policy import options, schema, values
from jail.policy.calls import Timeout
from jail.policy.options import NO_DIRECTORY, Request, StrPath
from jail.policy.profile import Profile, updated

_MOST_NAMES = 64
_NO_HERE_DOCUMENTS = "buildah reads a here-document, such as <<EOF, only from its version 1.33 on"


def build_image(
    context: StrPath,
    name: str,
    *,
    file: StrPath | None = None,
    build_args: Mapping[str, str] | None = None,
    allow_host: Sequence[str] = (),
    target: str | None = None,
    on_output: Callable[[str], object] | None = None,
    timeout: Timeout = None,
    memory: int | str | None = None,
    disk: int | str | None = None,
) -> Image:
    """Build a Dockerfile with buildah, and store the image under `name`.

    The build reads only the directory `context` and the images that it names, and reaches only
    the hosts of `allow_host`. `on_output` is given each line, escaped and without its end.
    The limits that are left out are those of the profile `task`.
    """
    store.checked_name(name)
    on_line = options.callback({"on_output": on_output}, "on_output") or _ignore
    grants = {"allow_host": allow_host, "timeout": timeout, "memory": memory, "disk": disk}
    task = Profile.load(os.path.join(places.shipped_profiles(), "task.toml"))
    request = options.request(task, NO_DIRECTORY, grants | {"root": True}, "build_image")
    secrets.refuse_planted_state(programs.outside_a_plan())
    state_dir = os.path.realpath(places.state_dir())
    with host_failures(f"build {name}"):
        recipe, ids = _recipe(context, file, build_args, target), _subordinate_ids()
        try:
            with contextlib.ExitStack() as stack:
                work = stack.enter_context(changes.work_directory(state_dir))
                empty = stack.enter_context(_empty_image(state_dir, work)).image
                sandbox = Sandbox(_on(empty, request), ids, Limits(request.profile, work), on_line)
                builder = Buildah(sandbox, work, recipe)
                bases = stack.enter_context(Bases(state_dir, work, sandbox))
                _build(builder, bases, on_line)
                builder.check_acls()
                most = request.profile.disk
                return importing.import_built(builder.push(), name, bases.beneath, max_size=most)
        except (SetupError, ProfileError):
            raise
        except JailError as error:
            raise BuildError(f"cannot build {name}: {error}") from None


def _ignore(line: str) -> None:
    pass


def _subordinate_ids() -> int:
    if os.getuid() == 0:
        # buildah needs a /proc with nothing covered, where uid 0 may write the kernel's settings.
        raise SetupError("a build cannot be confined for root; run it as an ordinary user")
    found = subordinate.find(programs.outside_a_plan())
    if isinstance(found, subordinate.Lack):
        raise SetupError(f"a build needs real users, but {found}")
    return found.ids


def _recipe(context: object, file: object, build_args: object, target: object) -> Recipe:
    given = _absolute(context, "context")
    if not os.path.isdir(given):
        raise ProfileError(f"the context {given} is not a directory")
    recipe = Recipe(
        importing.real_path(given, "build from"),
        "/recipe/Dockerfile",
        {},
        schema.checked(values.variables, build_args or {}, "build_args"),
        None if target is None else schema.checked(values.text, target, "target"),
    )
    usual = (f"{given}/{each}" for each in ("Dockerfile", "Containerfile"))
    wanted = usual if file is None else [_absolute(file, "file")]
    if (path := next(filter(os.path.lexists, wanted), None)) is None:
        raise ProfileError(f"{file} does not exist" if file else f"{given} has no Dockerfile")
    for top in (given, recipe.context):
        if within(path, top):  # It may be a link, which only the confined buildah follows.
            return recipe._replace(file=f"{buildah.CONTEXT}/{os.path.relpath(path, top)}")
    if not os.path.isfile(path):
        raise ProfileError(f"{file} is not a file")
    beside = {recipe.file: importing.real_path(path, "build from")}
    if os.path.isfile(ignored := f"{path}.dockerignore") and not os.path.islink(ignored):
        beside[f"{recipe.file}.dockerignore"] = importing.real_path(ignored, "build from")
    return recipe._replace(beside=beside)


def _absolute(path: object, what: str) -> str:
    given: str = schema.checked(values.path, path, what)
    return os.path.abspath(os.path.expanduser(given))


def _empty_image(state_dir: str, work: str) -> changes.Hold:
    """Only a jail on an image has other users. The build's runs no command, so needs no file."""
    os.mkdir(nothing := f"{work}/nothing", 0o755)
    return changes.add(state_dir, nothing, None, None)


def _on(image: Image, request: Request) -> Request:
    """The jail writes nothing itself, so it needs nobody to measure its disk."""
    changed = {"image": image.digest, "disk": None, "require": ("users",)}
    return request._replace(profile=updated(request.profile, changed))


def _build(builder: Buildah, bases: Bases, on_line: Callable[[str], object]) -> None:
    """buildah stops at each image that it lacks. It gets that, and goes on from there."""
    provided: dict[str, buildah.Base] = {}  # By the word in the Dockerfile.
    while (ran := builder.build()).exit_code:
        wanted = buildah.missing_image(ran.last_line)
        if len(provided) >= _MOST_NAMES and wanted:
            raise JailError(f"it has more than {_MOST_NAMES} names for images, the limit")
        if wanted and wanted not in provided:
            provided[wanted] = bases.prepare(wanted)
            builder.provide(wanted, provided[wanted])
        elif wanted and (word := builder.word_of_failed_from()) and word not in provided:
            provided[word] = provided[wanted]
            builder.provide(word, provided[word])
        elif problem := buildah.refusal(ran.last_lines):
            raise JailError(problem)
        else:
            said = ran.last_lines if on_line is _ignore else [ran.last_line]
            hints = [_NO_HERE_DOCUMENTS] if _met_here_document(ran.last_lines) else []
            raise BuildError("\n".join([*said, *ran.notes, *hints]))
    for note in ran.notes:
        on_line(f"jail: {note}")


def _met_here_document(lines: list[str]) -> bool:
    """In a RUN its first line is taken for an instruction, and in a COPY its mark for a file."""
    said = "\n".join(lines)
    return ("<<" in said and "Unknown instr" in said) or 'stat: "/<<' in said
