"""`AsyncJail`: the same jail for asyncio."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from jail.api import arguments
from jail.api.arguments import SpawnArguments
from jail.api.async_process import AsyncProcess
from jail.api.async_runner import AsyncRunner
from jail.api.jail import Described, Jail
from jail.api.process import Process
from jail.errors import SetupError
from jail.policy.calls import Argv, Timeout
from jail.policy.options import Options, ProfileLike, StrPath
from jail.policy.profile import Profile
from jail.protocol.client import Description
from jail.threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")


def _threaded(
    method: Callable[Concatenate[Jail, P], T],
) -> Callable[Concatenate["AsyncJail", P], Coroutine[Any, Any, T]]:
    """A method of `Jail` as a coroutine, with the same parameters."""

    @functools.wraps(method)
    async def call(self: "AsyncJail", /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound: Callable[P, T] = getattr(self.blocking, method.__name__)  # It may be a subclass's.
        return await in_thread(lambda: bound(*args, **kwargs))

    return call


class AsyncJail(AsyncRunner, Described):
    """`Jail` for asyncio. Cancelling `run` kills that command's tree.

    It opens in `async with`, or when it or its `open()` is awaited.
    """

    _opened: Jail | None

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        **grants: Unpack[Options],
    ) -> None:
        arguments.check_names("AsyncJail", grants, Options)
        super().__init__(lambda: Jail(profile, workspace, **grants))

    @classmethod
    def _opening(cls, open_jail: Callable[[], Jail]) -> Self:
        unopened = cls()
        unopened._open = open_jail
        return unopened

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
        """As `Jail.start`. Await it, or use it in `async with`."""
        unopened = cls._opening(
            lambda: Jail.start(name, profile, workspace, idle=idle, exist_ok=exist_ok, **grants)
        )
        if not exist_ok:  # Else other callers may be using it by now.
            unopened._undo = Jail.stop
        return unopened

    @classmethod
    def connect(cls, name: str) -> Self:
        """As `Jail.connect`. Await it, or use it in `async with`."""
        return cls._opening(lambda: Jail.connect(name))

    @classmethod
    def of(cls, jail: Jail) -> Self:
        """The same open jail, for asyncio."""
        twin = cls._opening(lambda: jail)
        twin._opened = jail
        return twin

    def _needs_opening(self) -> bool:
        return self.closed

    @property
    def blocking(self) -> Jail:
        """The same open jail, for threads."""
        if self._opened is None:
            raise SetupError("the jail is not open: use `async with jail.AsyncJail(...) as j`")
        return self._opened

    def _describe(self) -> Description:
        return self.blocking._describe()

    @property
    def profile(self) -> Profile:
        return self.blocking.profile

    @property
    def closed(self) -> bool:
        return self._opened is None or self._opened.closed

    async def spawn(self, command: Argv, **overrides: Unpack[SpawnArguments]) -> AsyncProcess:
        arguments.check_names("AsyncJail.spawn", overrides, SpawnArguments)
        return await self._process(lambda: self.blocking.spawn(command, **overrides))

    async def attach(self, id: str) -> AsyncProcess:
        """As `Jail.attach`."""
        return await self._process(lambda: self.blocking.attach(id))

    async def _process(self, make: Callable[[], Process]) -> AsyncProcess:
        started = await in_thread(make, lambda unwanted: unwanted._give_up())
        try:
            process = AsyncProcess(started)
            await process._connect()
        except BaseException:
            started._give_up()
            raise
        return process

    read_file = _threaded(Jail.read_file)
    write_file = _threaded(Jail.write_file)
    list_dir = _threaded(Jail.list_dir)
    stat = _threaded(Jail.stat)
    exists = _threaded(Jail.exists)
    make_dir = _threaded(Jail.make_dir)
    remove = _threaded(Jail.remove)
    rename = _threaded(Jail.rename)
    upload = _threaded(Jail.upload)
    download = _threaded(Jail.download)
    commands = _threaded(Jail.commands)
    usage = _threaded(Jail.usage)
    publish = _threaded(Jail.publish)
    why = _threaded(Jail.why)
    snapshot = _threaded(Jail.snapshot)
    record = _threaded(Jail.record)
    record_cell = _threaded(Jail.record_cell)

    def fork(self, *, agent_id: str | None = None, task_id: str | None = None) -> Self:
        """As `Jail.fork`. Await it, or use it in `async with`."""
        return self._opening(lambda: self.blocking.fork(agent_id=agent_id, task_id=task_id))

    async def stop(self) -> None:
        if self._opened is None:
            await self.open()
        await in_thread(self.blocking.stop)
