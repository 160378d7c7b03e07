"""One session of the OpenAI Agents SDK in a jail."""

import contextlib
import io
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

from agents.sandbox import Manifest, entries, errors
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from jail import Jail
from jail.agents import adapting
from jail.errors import DeniedError, ProfileError

_MAX_ARCHIVE = 1 << 30
_ONE_USER = "a jail has one user; leave out run_as, users and groups"


class State(SandboxSessionState):
    type: Literal["jail"] = "jail"


def check(manifest: Manifest, jail: Jail) -> None:
    """Refuse a manifest that asks for anything which the jail's own commands could not do."""
    if manifest.root != jail.workspace:
        raise ProfileError(
            f"the manifest's root is {manifest.root}, but the jail's workspace is "
            f"{jail.workspace}; leave root out, or set workspace.mount_at in the profile"
        )
    if manifest.extra_path_grants:
        raise ProfileError("a manifest cannot have extra_path_grants; grant paths in the profile")
    if manifest.users or manifest.groups:
        raise ProfileError(_ONE_USER)
    for path, entry in manifest.iter_entries():
        # The SDK copies LocalFile and LocalDir on the host, where nothing is hidden.
        if not isinstance(entry, entries.File | entries.Dir | entries.GitRepo):
            raise ProfileError(
                f"manifest entry {path}: a {type(entry).__name__} reaches outside the jail; "
                "use File, Dir or GitRepo, or grant the path in the profile"
            )


def _refuse_user(user: str | User | None) -> None:
    if user is not None:
        raise ProfileError(_ONE_USER)


class Session(BaseSandboxSession):
    def __init__(self, jail: Jail, state: State) -> None:
        self.state = state
        self._jail, self._async = adapting.both(jail)
        self._running = False
        self._env: dict[str, str] = {}
        # The workspace outlives a session, so a resumed one must not write its entries again.
        self._set_start_state_preserved(state.workspace_root_ready)

    async def _ensure_backend_started(self) -> None:
        check(self.state.manifest, self._jail)
        self._env = await self.state.manifest.environment.resolve()

    async def _after_start(self) -> None:
        self._running = True

    async def _shutdown_backend(self) -> None:
        self._running = False

    async def running(self) -> bool:
        return self._running and not self._jail.closed

    async def _validate_manifest_application(
        self,
        *,
        only_ephemeral: bool = False,
        manifest: Manifest | None = None,
        session_running: bool | None = None,
    ) -> None:
        """Capabilities can add entries to a session that is already running."""
        check(manifest or self.state.manifest, self._jail)

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _refuse_user(user)
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        limit = adapting.shorter(self._jail, timeout)
        try:
            result = await self._async.run(command, timeout=limit, env=self._env)
        except ProfileError as error:
            message = f"jail: {error}".encode()
            return ExecResult(stdout=b"", stderr=message, exit_code=adapting.UNSTARTED)
        if result.status == "timeout" and limit is not None:  # The profile's is told as a refusal.
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        remarks = adapting.remarks(result)
        if result.truncated:
            remarks += "\njail: the output was cut"
        stderr = result.stderr + remarks.encode(errors="backslashreplace")
        return ExecResult(stdout=result.stdout, stderr=stderr, exit_code=result.exit_code)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _refuse_user(user)
        try:
            return io.BytesIO(await self._async.read_file(self.normalize_path(path)))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (DeniedError, OSError, ProfileError) as error:
            failure = errors.WorkspaceArchiveReadError(path=path, cause=error, retryable=False)
            raise _explained(failure, error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _refuse_user(user)
        try:
            await self._async.write_file(self.normalize_path(path, for_write=True), data.read())
        except (DeniedError, OSError, ProfileError) as error:
            failure = errors.WorkspaceArchiveWriteError(path=path, cause=error, retryable=False)
            raise _explained(failure, error) from error

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        return ExposedPortEndpoint(host="127.0.0.1", port=port)

    async def persist_workspace(self) -> io.IOBase:
        """What the jail can read of its workspace, as a tar archive."""
        skipped = (f"--exclude=./{path}" for path in self._persist_workspace_skip_relpaths())
        async with self._archive() as archive:
            options = ("--ignore-failed-read", "--no-wildcards", *skipped)
            await self._exec_checked_nonzero("tar", "-cf", archive, *options, ".")
            return io.BytesIO(await self._async.read_file(archive, max_size=_MAX_ARCHIVE))

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """Unpacked inside, so a hostile archive can do no more than a command."""
        async with self._archive() as archive:
            await self._async.write_file(archive, data.read())
            await self._exec_checked_nonzero("tar", "-xf", archive, "--no-same-owner")

    @contextlib.asynccontextmanager
    async def _archive(self) -> AsyncIterator[str]:
        """A file in the jail's /tmp, since a command's output is capped."""
        path = f"/tmp/workspace-{uuid.uuid4().hex}.tar"
        try:
            yield path
        finally:
            await self._async.run(["rm", "-f", path])


def _explained(failure: errors.SandboxError, cause: Exception) -> errors.SandboxError:
    """The SDK's message, which is all that a model sees, speaks only of an archive."""
    failure.message = adapting.refusal(cause) if isinstance(cause, DeniedError) else str(cause)
    failure.args = (failure.message,)
    return failure
