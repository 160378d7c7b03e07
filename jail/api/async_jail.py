"""`AsyncJail`: the same jail for asyncio."""

import asyncio
import functools
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from jail.api import arguments
from jail.api.arguments import SpawnArguments
from jail.api.async_process import AsyncProcess
from jail.api.async_runner import AsyncRunner
from jail.api.files import MAX_DOWNLOAD
from jail.api.jail import Jail
from jail.api.process import Process
from jail.client import files
from jail.errors import SetupError
from jail.policy import options
from jail.policy.calls import Argv, Timeout
from jail.policy.options import Options, ProfileLike, StrPath
from jail.policy.profile import Profile
from jail.result import FileInfo, Transfer, Usage, Verdict
from jail.threads import in_thread

if TYPE_CHECKING:
    from jail.features.images.storage.store import Image


class AsyncJail(AsyncRunner):
    """`Jail` for asyncio. Cancelling `run` kills that command's tree.

    It opens in `async with`, or when it or its `open()` is awaited.
    """

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        **grants: Unpack[Options],
    ) -> None:
        options.check_keywords("AsyncJail", grants, Options.__annotations__)
        self._open = lambda: Jail(profile, workspace, **grants)
        self._undo = Jail.close  # For a jail that opens after its opening was cancelled.
        self._opened: Jail | None = None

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
        **grants: Unpack[Options],
    ) -> Self:
        """As `Jail.start`. Await it, or use it in `async with`."""
        unopened = cls._opening(lambda: Jail.start(name, profile, workspace, idle=idle, **grants))
        unopened._undo = Jail.stop
        return unopened

    @classmethod
    def connect(cls, name: str) -> Self:
        """As `Jail.connect`. Await it, or use it in `async with`."""
        return cls._opening(lambda: Jail.connect(name))

    @classmethod
    def of(cls, jail: Jail) -> Self:
        """The same open jail, for asyncio."""
        twin = cls()
        twin._open, twin._opened = lambda: jail, jail
        return twin

    @functools.cached_property
    def _one_opener(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def open(self) -> Self:
        async with self._one_opener:
            if self.closed:
                self._opened = await in_thread(self._open, self._undo)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    @property
    def blocking(self) -> Jail:
        """The same open jail, for threads."""
        if self._opened is None:
            raise SetupError("the jail is not open: use `async with jail.AsyncJail(...) as j`")
        return self._opened

    @property
    def id(self) -> str:
        return self.blocking.id

    @property
    def name(self) -> str | None:
        return self.blocking.name

    @property
    def profile(self) -> Profile:
        return self.blocking.profile

    @property
    def workspace(self) -> str:
        return self.blocking.workspace

    @property
    def enforced(self) -> dict[str, str]:
        return self.blocking.enforced

    @property
    def stage(self) -> str | None:
        return self.blocking.stage

    @property
    def published(self) -> dict[int, int]:
        return self.blocking.published

    @property
    def closed(self) -> bool:
        return self._opened is None or self._opened.closed

    async def spawn(self, command: Argv, **overrides: Unpack[SpawnArguments]) -> AsyncProcess:
        arguments.check_names("AsyncJail.spawn", overrides, SpawnArguments)
        started = await in_thread(lambda: self.blocking.spawn(command, **overrides), Process.kill)
        try:
            process = AsyncProcess(started)
            await process._connect()
        except BaseException:
            started.kill()
            raise
        return process

    async def read_file(self, path: StrPath, *, max_size: int | str = files.MAX_READ) -> bytes:
        return await in_thread(lambda: self.blocking.read_file(path, max_size=max_size))

    async def write_file(self, path: StrPath, data: str | bytes) -> None:
        await in_thread(lambda: self.blocking.write_file(path, data))

    async def list_dir(self, path: StrPath = ".", *, mark_directories: bool = False) -> list[str]:
        return await in_thread(
            lambda: self.blocking.list_dir(path, mark_directories=mark_directories)
        )

    async def stat(self, path: StrPath, *, follow_links: bool = True) -> FileInfo:
        return await in_thread(lambda: self.blocking.stat(path, follow_links=follow_links))

    async def exists(self, path: StrPath) -> bool:
        return await in_thread(lambda: self.blocking.exists(path))

    async def make_dir(self, path: StrPath, *, parents: bool = True, exist_ok: bool = True) -> None:
        await in_thread(lambda: self.blocking.make_dir(path, parents=parents, exist_ok=exist_ok))

    async def remove(
        self, path: StrPath, *, recursive: bool = False, missing_ok: bool = False
    ) -> None:
        await in_thread(
            lambda: self.blocking.remove(path, recursive=recursive, missing_ok=missing_ok)
        )

    async def rename(self, path: StrPath, target: StrPath) -> None:
        await in_thread(lambda: self.blocking.rename(path, target))

    async def upload(self, source: StrPath, target: StrPath = ".") -> Transfer:
        return await in_thread(lambda: self.blocking.upload(source, target))

    async def download(
        self,
        source: StrPath,
        target: StrPath,
        *,
        max_size: int | str = MAX_DOWNLOAD,
        max_entries: int = files.MAX_ENTRIES,
    ) -> Transfer:
        download = self.blocking.download
        return await in_thread(
            lambda: download(source, target, max_size=max_size, max_entries=max_entries)
        )

    async def usage(self) -> Usage:
        return await in_thread(self.blocking.usage)

    async def why(
        self, action: Literal["read", "write", "exec", "connect"], target: StrPath
    ) -> Verdict:
        return await in_thread(lambda: self.blocking.why(action, target))

    async def snapshot(self, name: str) -> "Image":
        return await in_thread(lambda: self.blocking.snapshot(name))

    def fork(self, *, agent_id: str | None = None, task_id: str | None = None) -> Self:
        """As `Jail.fork`. Await it, or use it in `async with`."""
        unopened = type(self)()
        unopened._open = lambda: self.blocking.fork(agent_id=agent_id, task_id=task_id)
        return unopened

    async def close(self) -> None:
        if self._opened:
            await in_thread(self._opened.close)

    async def stop(self) -> None:
        if self._opened is None:
            await self.open()
        await in_thread(self.blocking.stop)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()
