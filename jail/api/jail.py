"""`run` and `Jail`: the blocking interface."""

import contextlib
import functools
import os
import weakref
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from jail import interrupts
from jail.api import ahead, arguments
from jail.api.arguments import Call, OneShotArguments, RunArguments, SpawnArguments
from jail.api.cell import CellRecord
from jail.api.files import FileMethods
from jail.api.process import Process
from jail.client.link import Link
from jail.errors import ProfileError
from jail.features.audit.storage import alerts
from jail.features.named.storage import names
from jail.linux.opener import Opener
from jail.owner.owner import Owner
from jail.policy import calls, options, schema, values
from jail.policy.calls import Argv, Timeout
from jail.policy.options import Options, ProfileLike, StrPath
from jail.policy.profile import Profile
from jail.protocol import client
from jail.reasons import Reason
from jail.result import CommandInfo, Result, Usage, Verdict
from jail.text import printable

if TYPE_CHECKING:
    from jail.features.images.storage.store import Image
    from jail.features.named.owner.keeper import Keeper

_TIME_TO_HEAR = 2.0  # How a detached command has ended, once its jail has.


class Runner:
    """The typed face of whatever can run a command to its end."""

    def _run(self, call: Call) -> Result[Any]:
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
        """Run a command and capture its output. docs/python.md lists the keywords."""
        call = Call.of(f"{type(self).__name__}.run", command, text, more)
        return call.checked(self._run(call))

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Described:
    """The properties that `Jail` and `AsyncJail` share."""

    def _describe(self) -> client.Description:
        raise NotImplementedError

    @property
    def id(self) -> str:
        """As `jail ps` shows it."""
        return self._describe().id

    @property
    def name(self) -> str | None:
        return self._describe().name

    @property
    def workspace(self) -> str:
        """Where relative paths start, as the jail names it."""
        return self._describe().workspace

    @property
    def enforced(self) -> dict[str, str]:
        return dict(self._describe().enforced)

    @property
    def stage(self) -> str | None:
        """The id of its stage, if it has one. An empty stage is removed when the jail ends."""
        return self._describe().stage

    @property
    def published(self) -> dict[int, int]:
        """For each published port of the jail's, its port on the host's loopback."""
        return dict(self._describe().published)


class Jail(Runner, Described, FileMethods):
    """A jail that stays open, so that /tmp, home and servers last from one command to the next.

    Safe to share between threads. The limits other than `timeout` bound all of it together.
    """

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        **grants: Unpack[Options],
    ) -> None:
        self._use(Owner(options.request(profile, workspace, grants)))

    def _use(self, link: Link) -> None:
        self._link, self._opener = link, Opener()
        self._processes: set[Process] = set()  # Held, since a command dies with its handle.
        self._detached = weakref.WeakValueDictionary[str, Process]()
        self._keepers: dict[int, Keeper] = {}  # By pid: a forked worker lacks its parent's threads.

    def _keeper(self) -> Link:
        """What answers for detached commands. A named jail's owner has its own."""
        if not isinstance(owner := self._link, Owner):
            return owner
        from jail.features.named.owner.keeper import Keeper

        return self._keepers.setdefault(os.getpid(), Keeper(owner, owner.running_commands))

    @classmethod
    def _of(cls, link: Link) -> Self:
        opened = cls.__new__(cls)
        opened._use(link)
        return opened

    @classmethod
    def start(
        cls,
        name: str,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        *,
        idle: Timeout = None,
        exist_ok: bool = False,
        **grants: Unpack[Options],
    ) -> Self:
        """Open a jail that outlives this process, and connect to it.

        It ends on `stop`, or once no client has used it for `idle`. If the name is taken this
        raises AlreadyRunningError, unless `exist_ok` is given and that jail has the same grants.
        """
        from jail.features.named.owner import sharing

        asked = options.request(profile, workspace, grants, "Jail.start")
        asked = asked._replace(hooks=asked.hooks._replace(name=names.checked(name)))
        seconds = None if idle is None else schema.checked(values.duration_with_unit, idle, "idle")
        exist_ok = schema.checked(values.flag, exist_ok, "exist_ok")
        with interrupts.deferred():
            link, warnings = sharing.start(asked, seconds, exist_ok)
            connected = cls._connected(link)
        for warning in warnings or ():
            alerts.to_logger(printable(f"warning: {warning}"))
        return connected

    @classmethod
    def connect(cls, name: str) -> Self:
        """Use a named jail. Closing only disconnects, and ends this client's own commands."""
        from jail.features.named.client.remote import RemoteLink

        with interrupts.deferred():
            return cls._connected(RemoteLink(names.checked(name), alerts.to_logger))

    @classmethod
    def _connected(cls, link: Link) -> Self:
        connected = cls._of(link)
        weakref.finalize(connected, link.close)
        connected._describe()  # So that the properties still answer after `close`.
        return connected

    def _describe(self) -> client.Description:
        return self._link.ask(client.Describe(), client.Description)

    @functools.cached_property
    def profile(self) -> Profile:
        """The profile in force, options included."""
        import pickle

        answer = self._link.ask(client.GetProfile(), client.ProfileInForce)
        profile: Profile = pickle.loads(answer.profile)
        return profile

    @property
    def closed(self) -> bool:
        """True after `close`, and if the jail was killed."""
        return not self._link.alive

    def _run(self, call: Call) -> Result[Any]:
        return call.perform(self._link)

    def spawn(self, command: Argv, **overrides: Unpack[SpawnArguments]) -> Process:
        """Start a command with streaming pipes. It is ended by its timeout, or with the jail.

        With `detach` the jail keeps its output and status for `attach`. It then has no stdin, no
        timeout unless one is given, and in a named jail it outlives this client.
        With `terminal`, it has a terminal of 24 by 80.
        """
        arguments.check_names("Jail.spawn", overrides, SpawnArguments)
        detach, timeout = bool(overrides.get("detach")), overrides.get("timeout")
        if (terminal := bool(overrides.get("terminal"))) and detach:
            raise ProfileError("a detached command has no terminal")
        run = calls.checked(
            command, overrides.get("cwd"), overrides.get("env"), timeout, overrides.get("user")
        )
        with interrupts.deferred():
            if detach:
                return self._spawn_detached(run)
            process = Process(self._link, run, terminal)
            self._release_ended()
            self._processes.add(process)
        return process

    def _spawn_detached(self, run: client.Run) -> Process:
        from jail.api import detached

        process = detached.start(self._link, self._keeper(), run)
        if isinstance(self._link, Owner):
            self._detached[process.id] = process
        return process

    def _release_ended(self) -> None:
        if self._opener.is_this_process:
            self._processes -= {old for old in list(self._processes) if old.poll() is not None}

    def attach(self, id: str) -> Process:
        """A `Process` for a detached command: its output so far and what follows, and its status.

        Closing it, or this client, leaves the command running.
        """
        from jail.api import detached

        return detached.DetachedProcess(self._keeper(), id, is_ours=False)

    def commands(self) -> list[CommandInfo]:
        """Every client's running commands, and the detached ones that have ended. Oldest first."""
        from jail.api import detached

        self._release_ended()
        return detached.commands(self._keeper())

    def usage(self) -> Usage:
        return Usage(*self._link.ask(client.GetUsage(), client.Value).value)

    def publish(self, port: int | str) -> int:
        """Open `PORT` or `"OUTSIDE:PORT"` of a jail that may ask. Returns the host's port."""
        from jail.features.network import publishing

        outside, own = publishing.publish(self.id, port)
        self._describe().published[own] = outside
        return outside

    def why(
        self, action: Literal["read", "write", "exec", "connect", "request"], target: StrPath
    ) -> Verdict:
        """The rule that decides an action, as `jail why` prints it."""
        said = self._link.ask(client.Why(action, arguments.path(target)), client.Because)
        reason = Reason(said.reason) if said.reason else None
        return Verdict(said.allowed, said.target, said.rule, said.hint, reason, said.fix)

    def snapshot(self, name: str) -> "Image":
        """Store the jail's root and scratch workspace as an image. Commands pause meanwhile."""
        from jail.features.images.api.forks import snapshot

        return snapshot(self._link, self.profile, name)

    def fork(self, *, agent_id: str | None = None, task_id: str | None = None) -> Self:
        """A new jail with this one's files and profile, and no processes. It can outlive this."""
        from jail.features.images.api.forks import fork_request

        # Functions cannot be sent, but a parent in this process still has them.
        hooks = self._link.asked.hooks if isinstance(self._link, Owner) else None
        labels = {"agent_id": agent_id, "task_id": task_id}
        with interrupts.deferred(), fork_request(self._link, self.profile, hooks, labels) as asked:
            return self._of(Owner(asked))

    def record(self, action: str, outcome: str, target: str, *, rule: str | None = None) -> None:
        """Add a record of your own to this jail's audit log, such as an approval."""
        record = client.Record(str(action), str(outcome), str(target), rule and str(rule))
        self._link.request(record)

    def record_cell(self, code: str) -> CellRecord:
        """Call before an interpreter in the jail runs `code`, which is then recorded in full."""
        return CellRecord(self._link, code)

    def close(self) -> None:
        """End every process in the jail, or only this client's commands if the jail is named.

        When this returns, they are gone.
        """
        self._link.close()
        self._wait_for_processes()

    def stop(self) -> None:
        """End the jail for every client. For a jail that has no name, this is `close`."""
        self._link.stop()
        self._wait_for_processes()

    def _wait_for_processes(self) -> None:
        if self._opener.is_this_process:
            for process in list(self._processes):
                process.wait()
            self._processes.clear()
            if keeper := self._keepers.get(os.getpid()):
                keeper.finish()
            for held in self._detached.valuerefs():
                with contextlib.suppress(TimeoutError):  # If its own `on_alert` closes the jail.
                    if detached := held():
                        detached.wait(_TIME_TO_HEAR)


@overload
def run(
    command: Argv,
    profile: ProfileLike = ...,
    workspace: StrPath | None = ...,
    *,
    text: Literal[False] = False,
    **more: Unpack[OneShotArguments],
) -> Result[bytes]: ...
@overload
def run(
    command: Argv,
    profile: ProfileLike = ...,
    workspace: StrPath | None = ...,
    *,
    text: Literal[True],
    **more: Unpack[OneShotArguments],
) -> Result[str]: ...
@overload
def run(
    command: Argv,
    profile: ProfileLike = ...,
    workspace: StrPath | None = ...,
    *,
    text: bool,
    **more: Unpack[OneShotArguments],
) -> Result[Any]: ...
def run(
    command: Argv,
    profile: ProfileLike = "reader",
    workspace: StrPath | None = None,
    *,
    text: bool = False,
    **more: Any,
) -> Result[Any]:
    """Run one command in a fresh jail. Takes the keywords of `Jail` and of `Jail.run`."""
    arguments.check_names("run", more, OneShotArguments, "text", "profile", "workspace")
    own: dict[str, Any] = {
        name: more.pop(name) for name in arguments.Capturing.__annotations__ if name in more
    }
    if more.get("image") and more.get("user"):  # As in `Jail.run`. An image takes no host's user.
        more["image_user"] = more.pop("user")
    call = Call.of("run", command, text, own)
    call.run.last = True
    with interrupts.deferred():
        owner = ahead.open_jail(options.request(profile, workspace, more))
        try:
            return call.checked(call.perform(owner))
        finally:
            ahead.close_jail(owner)
