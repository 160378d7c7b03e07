"""`AsyncPool`: the same pool for asyncio."""

import asyncio
from collections.abc import Generator
from typing import Any, Self, Unpack

from jail.api import arguments
from jail.api.async_jail import AsyncJail
from jail.api.async_runner import AsyncRunner
from jail.api.pool import LeaseOptions, Pool
from jail.errors import SetupError
from jail.policy import options
from jail.policy.options import Options, ProfileLike, StrPath
from jail.threads import in_thread


class AsyncPool(AsyncRunner):
    """`Pool` for asyncio. It opens in `async with`, or when it or its `open()` is awaited."""

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        *,
        size: int = 4,
        **grants: Unpack[Options],
    ) -> None:
        options.check_keywords("AsyncPool", grants, Options.__annotations__)
        self._open = lambda: Pool(profile, workspace, size=size, **grants)
        self._opened: Pool | None = None
        self._one_opener = asyncio.Lock()

    async def open(self) -> Self:
        async with self._one_opener:
            if self._opened is None:
                self._opened = await in_thread(self._open, Pool.close)
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    @property
    def blocking(self) -> Pool:
        """The same open pool, for threads."""
        if self._opened is None:
            raise SetupError("the pool is not open: use `async with jail.AsyncPool(...) as pool`")
        return self._opened

    @property
    def ready(self) -> int:
        return self.blocking.ready

    def take(self, **lease: Unpack[LeaseOptions]) -> AsyncJail:
        """As `Pool.take`. Await it, or use it in `async with`."""
        arguments.check_names("AsyncPool.take", lease, LeaseOptions)
        pool = self.blocking
        return AsyncJail._opening(lambda: pool.take(**lease))

    async def close(self) -> None:
        if self._opened:
            await in_thread(self._opened.close)

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *_: object) -> None:
        await self.close()
