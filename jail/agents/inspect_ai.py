"""The sandbox type "jail" for Inspect, which finds this module through its entry point."""

import contextlib
import errno
import os
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal, Self, overload

from jail import AsyncJail, Reason
from jail.agents import adapting
from jail.errors import DeniedError, ProfileError, SetupError
from jail.result import Result

with adapting.extra("inspect", "inspect_ai"):
    from inspect_ai import util
    from inspect_ai.util import ExecResult, SandboxEnvironment, sandbox, sandboxenv

import anyio
from pydantic import BaseModel

from jail.agents import inspect_task
from jail.agents.container import Container
from jail.agents.inspect_task import JailConfig

__all__ = ["JailConfig", "JailSandbox", "fork"]


@sandboxenv(name="jail")
class JailSandbox(SandboxEnvironment):
    """One sample's jail, which `jail` holds."""

    def __init__(self, jail: AsyncJail, container: Container | None = None) -> None:
        super().__init__()
        self.jail, self._container = jail, container or Container(jail, jail.workspace, {})
        self._user: list[str] = []

    @classmethod
    def config_files(cls) -> list[str]:
        """Inspect looks for these beside a task. It also hands over a task's own for Docker."""
        return [*inspect_task.COMPOSE_FILES, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> JailConfig:
        return JailConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return 2 * len(os.sched_getaffinity(0))

    def default_polling_interval(self) -> float:
        return 0.2

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        await inspect_task.prepare(task_name, config)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: BaseModel | str | None, cleanup: bool
    ) -> None:
        inspect_task.forget_builds()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        container = await inspect_task.open_sample(task_name, config, metadata)
        return {"default": cls(container.jail, container)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._close()

    async def _close(self) -> None:
        with anyio.CancelScope(shield=True):  # An interrupt has already cancelled the sample.
            await self._container.close()

    @contextlib.asynccontextmanager
    async def fork(self) -> AsyncIterator[Self]:
        """A sandbox with a copy of this one's files, and none of its processes."""
        container = await self._container.fork()
        forked = type(self)(container.jail, container)
        try:
            yield forked
        finally:
            await forked._close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        try:
            user = await self._checked_user(user or None)
            limit = adapting.shorter(self.jail.blocking, timeout)
            result = await self._container.run(
                cmd, input=input, cwd=cwd, env=env, timeout=limit, user=user
            )
        except ProfileError as error:  # A model wrote the command, so this must not end the sample.
            return ExecResult(False, adapting.UNSTARTED, "", f"jail: {error}")
        except SetupError as error:
            raise util.SandboxUnavailableError(str(error)) from error
        return self._exec_result(result)

    def _exec_result(self, result: Result[str]) -> ExecResult[str]:
        remarks = adapting.remarks(result)
        if result.aborted:
            raise util.SandboxUnavailableError("; ".join(result.warnings))
        if result.status == "timeout":
            output = result.stdout + result.stderr
            raise util.SandboxTimeoutError(remarks.strip(), output, reason="command")
        if result.status == "denied":
            raise PermissionError(errno.EACCES, remarks.strip())
        if result.truncated:
            limit = f"{self.jail.profile.max_output} bytes"
            raise util.OutputLimitExceededError(limit, result.stdout + result.stderr)
        succeeded = result.exit_code == 0
        return ExecResult(succeeded, result.exit_code, result.stdout, result.stderr + remarks)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with _file_errors(file):
            user = await self._checked_user(user)
            await self.jail.write_file(self._container.path(file), contents, user=user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...
    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...
    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits = util.SandboxEnvironmentLimits
        with _file_errors(file):
            path, user = self._container.path(file), await self._checked_user(user)
            try:
                most = limits.MAX_READ_FILE_SIZE
                data = await self.jail.read_file(path, max_size=most, user=user)
            except DeniedError as error:
                if error.reason is Reason.TOO_LARGE:
                    limit = limits.MAX_READ_FILE_SIZE_STR
                    raise util.OutputLimitExceededError(limit, None) from error
                raise
        return data.decode() if text else data

    async def _checked_user(self, user: str | None) -> str | None:
        """What to pass to the jail."""
        if user is None:
            return None
        if not self.jail.profile.has_root:
            if user in await self._user_spellings():
                return None
            raise util.SandboxUserUnsupportedError(f"the jail has one user, and it is not {user!r}")
        try:
            await self.jail.exists("/", user=user)
        except ProfileError as error:
            raise util.SandboxUserUnsupportedError(str(error)) from error
        return user

    async def _user_spellings(self) -> list[str]:
        """The uid and the name inside, which need not be the caller's: root's jail is not root."""
        if not self._user:
            limit = adapting.shorter(self.jail.blocking, 30)
            said = await self.jail.run(["sh", "-c", "id -u; id -un"], timeout=limit, text=True)
            self._user = said.stdout.split()
        return self._user


def fork(name: str | None = None) -> contextlib.AbstractAsyncContextManager[JailSandbox]:
    """For a scorer: the sample's files, where nothing that the agent left running can reach."""
    current: JailSandbox = sandbox(name).as_type(JailSandbox)
    return current.fork()


@contextlib.contextmanager
def _file_errors(path: str) -> Iterator[None]:
    """Inspect shows these types to the model. Any other would end the sample."""
    try:
        yield
    except DeniedError as error:
        raise PermissionError(errno.EACCES, str(error), path) from error
    except ProfileError as error:
        raise FileNotFoundError(errno.ENOENT, str(error), path) from error
    except SetupError as error:
        raise util.SandboxUnavailableError(str(error)) from error
