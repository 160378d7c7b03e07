"""The messages between an owner, the fork server and a launcher.

Each request carries a channel as its first descriptor, on which the answers come.
"""

from types import CodeType
from typing import Any, Literal

from jail.protocol.message import Message

FileCallName = Literal[
    "stat", "lstat", "mode", "identity", "mkdir", "makedirs", "rmdir", "unlink", "rename", "symlink"
]
Limit = Literal[
    "timeout", "memory", "cpus", "processes", "disk", "tmp_size", "file_size", "open_files"
]
Packed = tuple[Any, ...]  # A record of spec.py, as plain tuples.

# Building a jail: from the owner to the fork server, and the answers.


class Launch(Message):
    """With a pidfd of the owner, and a file for the tracer if the spec asks for one."""

    spec: bytes  # From `Spec.packed`.
    supplied: Packed
    labels: dict[str, str]  # For `jail ps`.


class Ready(Message):
    """With a pidfd of init, and a listening socket for each of the spec's ports and its agent.

    From here on the channel is the jail's control channel, and closing it ends the jail.
    """

    enforced: dict[str, str]
    init: int
    has_gate: bool = True  # False where a container manager holds the one seccomp listener.


class LaunchFailed(Message):
    reason: str


class PathMoved(Message):
    """The host changed a path after the plan was made. A new plan may work."""

    path: str


class JailEnded(Message):
    """On the control channel, if the jail ended without its owner asking."""

    cause: str
    out_of_memory: bool = False


# Covers: between the owner and the fork server.


class KeepCovers(Message):
    """With a pidfd of init. Closing the channel ends the jail."""

    covers: list[Packed]
    init: int
    account: tuple[int, int, tuple[int, ...]] | None
    jail: str  # Its id, as in the labels.


class AddCovers(Message):
    """If it brings a channel, that is closed once every cover has been checked."""

    covers: list[Packed]


class Covered(Message):
    targets: list[str]


class CoversFailed(Message):
    reason: str


# Snapshots: from the owner to the fork server, and the answers.


class CopyLayer(Message):
    """With a pidfd of init."""

    init: int
    upper: str
    below: tuple[str, ...]  # The layers that the copy will lie on.
    destination: str
    known: str | None  # The fingerprint of the owner's last copy.


class LayerCopied(Message):
    fingerprint: str | None  # None if the files can change without changing it.
    is_new: bool  # Otherwise nothing was copied: the layer is empty, or the last copy will do.
    is_empty: bool


class LayerNotCopied(Message):
    reason: str


# Commands: from the owner to the launcher, and the answers.


class Spawn(Message):
    """With stdin, stdout and stderr; those left out at the front are /dev/null.

    Closing the channel kills the command's tree.
    """

    argv: list[bytes]
    env: dict[str, str]
    cwd: str
    timeout: float | None = None
    umask: int = 0o022
    terminal: int | None = None  # Which standard descriptor is its controlling terminal.
    announce: bool = False  # Whether to answer `Spawned`.
    last: bool = False  # The jail is used for nothing after it.
    code: tuple[CodeType, Any] | None = None  # Python to run in place of argv, and its argument.


class Spawned(Message):
    pass


class SendSignal(Message):
    """SIGKILL ends the command's whole tree. Any other goes to its process group."""

    number: int


class SyscallRefused(Message):
    name: str


class NotSpawned(Message):
    step: Literal["chdir", "exec"]
    errno: int


class Exited(Message):
    wait_status: int
    ended_by: Limit | None
    limits_met: list[Limit]
    refused: list[str]  # System calls.
    cpu_time: float
    peak_memory: int | None
    jail_is_empty: bool  # Looked at only after the last command.


class Drain(Message):
    """With no channel, only pipes that a command's descendants still write to."""


# Descriptors that the launcher opens inside the jail.


class OpenPath(Message):
    path: str
    purpose: Literal["read", "write", "list"]
    umask: int = 0o022
    size: int = 0  # Of what will be written.


class PathCall(Message):
    """The answer is `Returned` or `NotOpened`."""

    call: FileCallName
    path: str
    other: str = ""
    umask: int = 0o022


class MeasureUsage(Message):
    """The answer is `Returned`, with the fields of a `Usage`."""


class OpenPty(Message):
    pass


class OpenSocket(Message):
    family: int


class Opened(Message):
    pass


class Returned(Message):
    value: Any


class NotOpened(Message):
    errno: int


# Between a launcher and its disk meter.


class MeasureDisk(Message):
    init: int


class DiskMeasured(Message):
    used: int


class DiskNotMeasured(Message):
    reason: str


# Between a launcher and the fork server.


class SeccompListener(Message):
    pass


class GateRefused(Message):
    tag: int
    name: str


class DiskRefused(Message):
    """A command asked fallocate for more than the whole limit."""

    tag: int


class SetDirectoryMode(Message):
    """With a channel, and the directory at which a relative path starts."""

    path: bytes
    mode: int


class SetPlainMode(Message):
    """For an apparent root: a chmod without its set-id bits. With a channel."""

    path: bytes  # Absolute.
    mode: int


class CopyUp(Message):
    """With a channel, which closes once the directory can be renamed, or never will be."""

    old: bytes
    new: bytes
    swaps: bool


class SaveGitConfig(Message):
    """To the owner, with a channel and the jail's root. `path`.lock is to replace `path`."""

    path: str


class Assisted(Message):
    """The call is over, with this errno or 0."""

    errno: int


class OomKillsSeen(Message):
    """So that the fork server does not blame these if the launcher is killed later."""

    count: int


class WatchActivity(Message):
    """To the fork server: look every `interval` seconds whether the jail's processes have run."""

    serial: int
    init: int
    interval: float


class WatchingActivity(Message):
    """The answer: from now on, a `JailRan` follows whenever one of these has run.

    It brings a descriptor that turns readable if the fork server fails to look in time. It comes
    again, with no pids and no descriptor, once one of them has ended.
    """

    serial: int  # The request's.
    pids: list[int]  # As the jail numbers them.


class JailRan(Message):
    pass


class StopWatching(Message):
    pass
