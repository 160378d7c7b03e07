"""`AsyncPool`: the same pool for asyncio."""

from typing import Unpack

from jail.api import arguments
from jail.api.async_jail import AsyncJail
from jail.api.async_runner import AsyncRunner
from jail.api.pool import LeaseOptions, Pool
from jail.errors import SetupError
from jail.policy.options import Options, ProfileLike, StrPath


class AsyncPool(AsyncRunner):
    """`Pool` for asyncio. It opens in `async with`, or when it or its `open()` is awaited."""

    _opened: Pool | None

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        *,
        size: int = 4,
        **grants: Unpack[Options],
    ) -> None:
        arguments.check_names("AsyncPool", grants, Options)
        super().__init__(lambda: Pool(profile, workspace, size=size, **grants))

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
