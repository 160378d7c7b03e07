"""The messages between an owner, the fork server and a launcher.

Each request carries a channel as its first descriptor, on which the answers come.
"""

from types import CodeType
from typing import Any, Literal

from jail.linux.proc import Ids
from jail.protocol.message import Message

Limit = Literal[
    "timeout", "memory", "cpus", "processes", "disk", "tmp_size", "file_size", "open_files"
]
Packed = tuple[Any, ...]  # A record of spec.py, as plain tuples.

# Building a jail: from the owner to the fork server, and the answers.


class Launch(Message):
    """With a pidfd of the owner, and what the owner's parts hand to the launcher."""

    spec: bytes  # From `Spec.packed`.
    supplied: Packed
    id: str
    labels: dict[str, str]  # For `jail ps`.


class Ready(Message):
    """With a pidfd of init, and then the `sockets`.

    From here on the channel is the jail's control channel, and closing it ends the jail.
    """

    enforced: dict[str, str]
    init: int
    warnings: list[str]
    sockets: list[str]  # Their names.
    launcher: int  # Its own pid.


class LaunchFailed(Message):
    reason: str


class PathMoved(Message):
    """The host changed a path after the plan was made. A new plan may work."""

    path: str


class JailEnded(Message):
    """On the control channel, if the jail ended without its owner asking."""

    cause: str
    out_of_memory: bool = False


class ToHelper(Message):
    """A request for one of the fork server's helpers, with a pidfd of the jail's init."""

    helper: str  # Its class, below jail.features.
    request: bytes  # Encoded, since the fork server may first have to load that helper.
    jail: str  # Its id.
    init: int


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
    job_control: bool = False
    announce: bool = False  # Whether to answer `Started`.
    last: bool = False  # The jail is used for nothing after it.
    code: tuple[CodeType, Any] | None = None  # Python to run in place of argv, and its argument.
    ids: Ids | None = None  # For root's launcher: whom to run it as.


class NotSpawned(Message):
    step: Literal["chdir", "exec"]
    errno: int


class Exited(Message):
    wait_status: int
    ended_at: float  # By `time.monotonic`. The owner may read this message much later.
    ended_by: Limit | None
    limits_met: list[Limit]
    refused: list[str]  # System calls.
    cpu_time: float
    peak_memory: int | None
    jail_is_empty: bool  # Looked at only after the last command.


# Beside these, the launcher takes the requests of client.py that concern files, terminals and use.


class OpenSocket(Message):
    family: int


class CallFailed(Message):
    errno: int


# Between a launcher and the fork server.


class SeccompListener(Message):
    pass


class SetMode(Message):
    """A chmod with a set-id bit. With a channel, and the directory at which `path` starts."""

    path: bytes
    mode: int


class ChangeFile(Message):
    """With a channel and a directory. In a jail with root, a call to make for a command."""

    change: str  # "chmod", "chown" or "mkdir".
    caller: int  # The thread, by its id in the jail.
    start: str  # The link in its /proc directory at which `path` starts.
    path: bytes  # Empty for that file itself.
    follows: bool
    values: list[int]  # A mode, or a uid and a gid.


class Suspend(Message):
    """With a channel. A process is sending its own group a SIGTSTP that the kernel may discard."""

    group: int


class Assisted(Message):
    """The call is over, with this errno or 0."""

    errno: int
