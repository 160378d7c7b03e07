"""`run` and `Jail`: the blocking interface."""

import os
from collections.abc import Mapping
from typing import Any, Literal, Self, TypedDict, Unpack, overload

from jail.api.process import Process
from jail.client import exchange, files
from jail.owner.command import Argv, Call, Timeout, checked
from jail.owner.owner import Session
from jail.policy import executed, options
from jail.policy.options import Options, ProfileLike, StrPath
from jail.policy.profile import Profile
from jail.result import Result


class Overrides(TypedDict, total=False):
    """What one command in an open jail may change. `env` adds to the jail's."""

    timeout: Timeout
    cwd: StrPath | None
    env: Mapping[str, str] | None


class RunArguments(Overrides, total=False):
    input: str | bytes | None
    check: bool


class _OneShotArguments(Options, total=False):
    cwd: StrPath | None
    input: str | bytes | None
    check: bool


class Runner:
    """The typed face of whatever can run a command to its end."""

    def _run(self, call: Call, data: memoryview | None, text: bool) -> Result[Any]:
        raise NotImplementedError

    @overload
    def run(
        self, command: Argv, *, text: Literal[False] = False, **more: Unpack[RunArguments]
    ) -> Result[bytes]: ...
    @overload
    def run(
        self, command: Argv, *, text: Literal[True], **more: Unpack[RunArguments]
    ) -> Result[str]: ...
    @overload
    def run(self, command: Argv, *, text: bool, **more: Unpack[RunArguments]) -> Result[Any]: ...
    def run(self, command: Argv, *, text: bool = False, **more: Any) -> Result[Any]:
        """Run a command and capture its output. Takes timeout, cwd, env, input and check."""
        data, check = exchange.encoded(more.pop("input", None)), more.pop("check", False)
        call = Call.of(command, **more)
        return checked(self._run(call, data, text), call, check)


class Jail(Runner):
    """A jail that stays open, so that /tmp, home and servers last from one command to the next.

    Safe to share between threads. The limits other than `timeout` bound all of it together.
    """

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        **grants: Unpack[Options],
    ) -> None:
        self._session = Session(options.request(profile, workspace, grants))
        self._processes: set[Process] = set()
        self._opener = os.getpid()

    @property
    def id(self) -> str:
        """As `jail ps` shows it."""
        return self._session.id

    @property
    def profile(self) -> Profile:
        """The profile in force, options included."""
        return self._session.plan.profile

    @property
    def workspace(self) -> str:
        """Where commands start, as the jail names it."""
        return self._session.plan.spec.cwd

    @property
    def enforced(self) -> dict[str, str]:
        return dict(self._session.enforced)

    @property
    def stage(self) -> str | None:
        """The id of its stage, if it has one. An empty stage is removed when the jail closes."""
        return self._session.staging.id if self._session.staging else None

    @property
    def closed(self) -> bool:
        """True after `close`, and if the jail was killed."""
        return not self._session.alive

    def _run(self, call: Call, data: memoryview | None, text: bool) -> Result[Any]:
        return exchange.run(self._session, call, data, text)

    def spawn(self, command: Argv, **overrides: Unpack[Overrides]) -> Process:
        """Start a command with streaming pipes. It is ended by its timeout, or with the jail."""
        process = Process(self._session, Call.of(command, **overrides))
        if self._opener == os.getpid():  # Held, since a command dies with its handle.
            self._processes -= {old for old in list(self._processes) if old.poll() is not None}
        self._processes.add(process)
        return process

    def read_file(self, path: StrPath, *, max_size: int = files.MAX_READ) -> bytes:
        """Read a regular file as a command would. Raises DeniedError, or the usual OSError."""
        return files.read(self._session, path, max_size)

    def write_file(self, path: StrPath, data: str | bytes) -> None:
        """Replace a file's content as a command would, making its parents if need be."""
        files.write(self._session, path, exchange.encoded(data) or memoryview(b""))

    def list_dir(self, path: StrPath = ".") -> list[str]:
        """The sorted names in a directory, as a command would see them."""
        return files.list_names(self._session, path)

    def close(self) -> None:
        """End every process in the jail. When this returns, they are gone."""
        was_open = not self._session.closed
        self._session.close()
        if not was_open or self._opener != os.getpid():
            return
        while self._processes:
            self._processes.pop().wait()
        for path in self._session.tripwires.check(thorough=True):
            self._session.trail.write("change", "high", "changed", path, rule=executed.WARNING)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@overload
def run(
    command: Argv,
    profile: ProfileLike = ...,
    workspace: StrPath | None = ...,
    *,
    text: Literal[False] = False,
    **more: Unpack[_OneShotArguments],
) -> Result[bytes]: ...
@overload
def run(
    command: Argv,
    profile: ProfileLike = ...,
    workspace: StrPath | None = ...,
    *,
    text: Literal[True],
    **more: Unpack[_OneShotArguments],
) -> Result[str]: ...
@overload
def run(
    command: Argv,
    profile: ProfileLike = ...,
    workspace: StrPath | None = ...,
    *,
    text: bool,
    **more: Unpack[_OneShotArguments],
) -> Result[Any]: ...
def run(
    command: Argv,
    profile: ProfileLike = "reader",
    workspace: StrPath | None = None,
    *,
    text: bool = False,
    **more: Any,
) -> Result[Any]:
    """Run one command in a fresh jail. Takes cwd, input, check, and the options of `Jail`."""
    data, check = exchange.encoded(more.pop("input", None)), more.pop("check", False)
    call = Call.of(command, more.pop("cwd", None))._replace(last=True)
    session = Session(options.request(profile, workspace, more))
    try:
        return checked(exchange.run(session, call, data, text), call, check)
    finally:
        session.close(wait=False)
