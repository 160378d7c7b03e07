"""The part of a plan that the launcher carries out. `packed` makes it fit for marshal."""

import enum
import functools
import marshal
from collections.abc import Sequence
from typing import Any, NamedTuple

from jail.linux.id_maps import IdMaps
from jail.linux.landlock_rights import PathRule, Right
from jail.linux.proc import Ids

OWN_FILES = "/run/jail"  # Where a jail with network has its authorities and settings.
# How a cover starts if it leaves something out.
COVER_NOTE = "# This is jail's copy, without the secrets. To grant the file:"
MASK_AT = "/proc/fs"  # In the launcher's own view of the host, where no grant can lie.
# Below it, a jail has the objects of the host's repositories, and their ignore files.
GIT_FILES = "/run/jail-git"


class StepKind(enum.StrEnum):
    """What a step puts at its target. The values are the words that --dry-run shows."""

    # Made in one of the jail's own tmpfs mounts:
    DIRECTORY = "dir"  # On an image that lacks it, `source` may be its mode in octal.
    FILE = "file"  # `source` is its content.
    LINK = "link"  # `source` is its text.
    TRUST_BUNDLE = "trust"  # A file of the certificates in `source`, then `Supplied.authority`.
    JAVA_STORE = "java-trust"  # A file that holds `Supplied.java_store`.
    # Mounted:
    BIND = "bind"  # The host path `source`.
    PROTECT = "protect"  # The target itself, read-only.
    PIN = "pin"  # The target itself, so that it cannot be renamed or removed.
    PRIVATE = "private"  # A directory of the jail's size-capped tmpfs.
    HOME = "home"  # `Supplied.home_directory`, in which the owner has made what the steps name.
    SCRATCH = "scratch"  # The `upper` of `Supplied.layer_directory`, over any `layers`.
    EMPTY_DIRECTORY = "cover"  # Read-only.
    OWN_DIRECTORY = "own"  # Read-only too. What jail puts there takes no room from /tmp.
    BLANK = "blank"  # A file of the jail's own that holds `source`.
    BLOCK = "block"  # A file that cannot be opened.
    # `layers` merged under `Supplied.upper_directory`, which takes every change. Its target is a
    # host path, in the launcher's own view of the host: each BIND from there gets the merged tree.
    OVERLAY = "overlay"
    # `layers` merged under `Supplied.layer_directory`, as the root. `source` is the image's digest.
    IMAGE = "image"


_STORES = (StepKind.TRUST_BUNDLE, StepKind.JAVA_STORE)
_MADE = (StepKind.DIRECTORY, StepKind.FILE, StepKind.LINK, *_STORES)


class Allow(enum.Flag):
    """What a mount allows besides reading."""

    NOTHING = 0
    WRITE = enum.auto()
    EXECUTE = enum.auto()
    DEVICES = enum.auto()


class Step(NamedTuple):
    """One step in building the jail's file tree."""

    kind: StepKind
    target: str
    source: str = ""
    flags: Allow = Allow.NOTHING
    layers: tuple[str, ...] = ()  # An overlay's lower directories on the host, topmost first.

    @property
    def is_made(self) -> bool:
        """Whether it is a directory, file or link that jail makes, and not a mount."""
        return self.kind in _MADE

    @property
    def is_generated_file(self) -> bool:
        """Whether jail writes its content. A FILE without any is only there to be mounted on."""
        if self.kind == StepKind.FILE:
            return bool(self.source)
        return self.kind in _STORES


def made_in_home(steps: Sequence[Step]) -> list[int]:
    """The numbers of the steps that make something in a lasting home, and not in a mount there."""
    homes = tuple(f"{step.target}/" for step in steps if step.kind == StepKind.HOME)
    inside = {number: step for number, step in enumerate(steps) if step.target.startswith(homes)}
    made = (StepKind.DIRECTORY, StepKind.FILE, StepKind.LINK)
    mounts = tuple(f"{step.target}/" for step in inside.values() if step.kind not in made)
    return [
        n for n, step in inside.items() if step.kind in made and not step.target.startswith(mounts)
    ]


def made_in_image(steps: Sequence[Step]) -> list[int]:
    """In a jail with an image, the numbers of the steps that make something outside every mount."""
    mounted = (
        s for s in steps if not s.is_made and s.kind not in (StepKind.IMAGE, StepKind.OVERLAY)
    )
    mounts = ("/dev/", "/proc/", *(f"{step.target}/" for step in mounted))
    return [
        n for n, step in enumerate(steps) if step.is_made and not step.target.startswith(mounts)
    ]


class CoverKind(enum.StrEnum):
    """From the weakest to the strongest. Each has the value of the `Access` that it enforces."""

    PIN = "pin"
    PROTECT = "protect"
    BLANK = "blank"
    HIDE = "hide"

    @property
    def hides(self) -> bool:
        return self in (CoverKind.BLANK, CoverKind.HIDE)


class Limits(NamedTuple):
    memory: int | None
    cpus: float | None
    processes: int | None
    open_files: int | None
    file_size: int | None
    tmp_size: int | None
    disk: int | None = None

    @property
    def has_few_open_files(self) -> bool:
        """Too few for the launcher to work under the limit, so each command sets its own."""
        return (self.open_files or 256) < 256


class Syscalls(NamedTuple):
    allow: tuple[str, ...]
    deny: tuple[str, ...]
    spawn: bool
    any_program: bool
    observe: bool = False  # Trace file calls, for --explain and `jail learn`.
    renames: bool = False  # Whether each stops, since one in an overlay may need help.
    root: bool = False  # Commands are root of a user namespace, with a container's capabilities.
    set_id: bool = False  # They may make set-id files at will, as they can write no host's file.
    disk: int | None = None  # `Limits.disk`, which fallocate could pass between two looks.
    has_devices: bool = False
    ids: tuple[int, int] | None = None  # The only uid and gid that exist in the jail.

    @property
    def guards_owners(self) -> bool:
        """Whether the jail has other users, and can write a directory of the host's."""
        return self.root and self.ids is None and not self.set_id

    @property
    def trapped_renames(self) -> set[str]:
        return {"rename", "renameat", "renameat2"} - set(self.deny) if self.renames else set()


class Spec(NamedTuple):
    bwrap: tuple[str, ...]
    holder: str
    account: Ids | None  # The host identity to take, for --user.
    steps: tuple[Step, ...]
    landlock: tuple[PathRule, ...]
    loaders: tuple[bytes, ...]  # The first bytes of each dynamic loader, under an allowlist.
    syscalls: Syscalls
    limits: Limits
    require: tuple[str, ...]
    cwd: str
    listen: tuple[int, ...] = ()  # Ports of the jail's loopback on which the owner will answer.
    has_gateway: bool = False
    agent_socket: str | None = None  # A path in the jail at which the owner will answer too.
    # A layer over the workspace: each path from there, with its mode and content. Parents come
    # first, the workspace itself is "", and a mode of 0 makes the name absent.
    mask: tuple[tuple[str, int, str], ...] = ()
    id_maps: IdMaps | None = None  # With these, root's jail has other users too.

    @property
    def writable_on_host(self) -> list[Step]:
        """The steps by which a command writes files that are not the jail's alone."""
        kinds = (StepKind.BIND, StepKind.HOME)
        return [step for step in self.steps if step.kind in kinds and Allow.WRITE in step.flags]

    @property
    def overlay(self) -> Step | None:
        """The stage's. A jail has one at most."""
        return next((step for step in self.steps if step.kind == StepKind.OVERLAY), None)

    @property
    def image(self) -> Step | None:
        return next((step for step in self.steps if step.kind == StepKind.IMAGE), None)

    def with_syscalls(self, **changes: Any) -> "Spec":
        return self._replace(syscalls=self.syscalls._replace(**changes))

    def packed(self) -> bytes:
        plain: dict[str, Any] = self._asdict()
        plain["steps"] = tuple(
            (kind.value, target, source, flags.value, layers)
            for kind, target, source, flags, layers in self.steps
        )
        plain["landlock"] = tuple((path, rights.value) for path, rights in self.landlock)
        plain["syscalls"], plain["limits"] = tuple(self.syscalls), tuple(self.limits)
        plain["id_maps"] = self.id_maps and tuple(self.id_maps)
        return marshal.dumps(tuple(plain.values()))

    @staticmethod
    @functools.lru_cache(maxsize=4)  # A caller mostly asks for the same jail again.
    def unpacked(packed: bytes) -> "Spec":
        spec = Spec(*marshal.loads(packed))
        return spec._replace(
            steps=tuple(
                Step(StepKind(kind), target, source, Allow(flags), layers)
                for kind, target, source, flags, layers in spec.steps
            ),
            landlock=tuple(PathRule(path, Right(rights)) for path, rights in spec.landlock),
            syscalls=Syscalls(*spec.syscalls),
            limits=Limits(*spec.limits),
            id_maps=spec.id_maps and IdMaps(*spec.id_maps),
        )


class Supplied(NamedTuple):
    """What exists only once a jail is being opened. Jails can share a spec, but never these."""

    upper_directory: str | None = None  # Holds the overlay's `upper` and `work` directories.
    authority: str = ""  # The certificate with which this jail's proxy signs, as PEM.
    home_directory: str | None = None  # A lasting home's `files`.
    layer_directory: str | None = None  # Holds `upper`, `work` and `thin`.
    plain_layer: str | None = None  # It lies on the image, and gives other users' files to ours.
    java_store: bytes = b""  # The jail's authorities, `authority` among them, in Java's format.
