"""The part of a plan that the launcher carries out. Plain data, so that marshal can send it."""

from typing import Any, NamedTuple


class Step(NamedTuple):
    """One step in building the jail's file tree.

    dir, file, link   made in a tmpfs of ours; `source` is the content or the link's text
    bind              the host path `source`
    protect, pin      the target mounted on itself, read-only or as it is
    private           a directory of the jail's size-capped tmpfs
    cover             an empty read-only directory
    blank, block      an empty read-only file, and one that cannot be opened

    Flags: w writable, x executable, d devices work.
    """

    kind: str
    target: str
    source: str = ""
    flags: str = ""


class Cover(NamedTuple):
    """A mount inside a grant that the fork server puts back whenever the host replaces the file.

    hide, blank   as a rule of that access
    protect, pin  as a step of that kind
    """

    target: str
    kind: str
    source: str  # The target's path on the host.
    grant: str  # The outermost directory above it that the host can change.
    staged: bool


class Limits(NamedTuple):
    memory: int | None
    cpus: float | None
    processes: int | None
    open_files: int | None
    file_size: int | None
    tmp_size: int | None


class Syscalls(NamedTuple):
    allow: tuple[str, ...]
    deny: tuple[str, ...]
    spawn: bool
    any_program: bool
    observe: bool = False  # For `jail learn`.


class Spec(NamedTuple):
    bwrap: tuple[str, ...]
    holder: str
    account: tuple[int, int, tuple[int, ...]] | None  # The host identity to take, for --user.
    steps: tuple[Step, ...]
    landlock: tuple[tuple[str, str], ...]
    loaders: tuple[bytes, ...]  # The first bytes of each dynamic loader, under an allowlist.
    syscalls: Syscalls
    limits: Limits
    require: tuple[str, ...]
    cwd: str
    overlay: tuple[str, str] | None  # The workspace, and the stage that takes its changes.
    listen: tuple[int, ...]  # Ports of the jail's loopback on which the caller will answer.

    def packed(self) -> tuple[Any, ...]:
        plain: dict[str, Any] = self._asdict()
        plain["steps"] = tuple(map(tuple, self.steps))
        plain["syscalls"], plain["limits"] = tuple(self.syscalls), tuple(self.limits)
        return tuple(plain.values())

    @classmethod
    def unpacked(cls, plain: tuple[Any, ...]) -> "Spec":
        spec = cls(*plain)
        return spec._replace(
            steps=tuple(map(Step._make, spec.steps)),
            syscalls=Syscalls(*spec.syscalls),
            limits=Limits(*spec.limits),
        )
