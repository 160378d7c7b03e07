"""One session of the OpenAI Agents SDK in a jail."""

import asyncio
import contextlib
import io
import uuid
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Literal, cast

from agents.sandbox import Manifest, entries, errors
from agents.sandbox.session import SandboxSessionState, pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User

from jail import Jail
from jail.agents import adapting
from jail.agents.openai_files import ONE_USER, Files, refuse_user
from jail.agents.openai_terminal import Terminal
from jail.errors import ProfileError

_MAX_ARCHIVE = 1 << 30
_MAX_UNREAD = 16 << 20  # Of a terminal, if the profile has no max_output.


class State(SandboxSessionState):
    type: Literal["jail"] = "jail"
    jail_id: str | None = None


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
        raise ProfileError(ONE_USER)
    for path, entry in manifest.iter_entries():
        # The SDK copies LocalFile and LocalDir on the host, where nothing is hidden.
        if not isinstance(entry, entries.File | entries.Dir | entries.GitRepo):
            raise ProfileError(
                f"manifest entry {path}: a {type(entry).__name__} reaches outside the jail; "
                "use File, Dir or GitRepo, or grant the path in the profile"
            )


def is_scratch(jail: Jail) -> bool:
    return jail.profile.workspace_mode == "scratch"


class Session(Files):
    def __init__(self, jail: Jail, state: State) -> None:
        self.state = state
        self._jail, self._async = adapting.both(jail)
        self._running = False
        self._env: dict[str, str] = {}
        self._terminals: dict[int, Terminal] = {}
        self._opening_terminal = asyncio.Lock()
        # A workspace that outlived the session must not get the manifest's entries again.
        has_lasted = not is_scratch(jail) or state.jail_id == jail.id
        self._set_start_state_preserved(state.workspace_root_ready and has_lasted)
        state.jail_id = jail.id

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
        refuse_user(user)
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        limit = adapting.shorter(self._jail, timeout)
        try:
            result = await self._async.run(
                command, timeout=limit, cwd=self._jail.workspace, env=self._env
            )
        except ProfileError as error:
            return _unstarted(error)
        if result.status == "timeout" and limit is not None:  # The profile's is told as a refusal.
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        remarks = adapting.remarks(result)
        if result.truncated:
            remarks += "\njail: the output was cut"
        stderr = result.stderr + remarks.encode(errors="backslashreplace")
        return ExecResult(stdout=result.stdout, stderr=stderr, exit_code=result.exit_code)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        """Without `tty` the command runs to its end, and the yield time is its timeout."""
        argv = self._prepare_exec_command(*command, shell=shell, user=user)
        if not tty:
            done = await self._exec_internal(*argv, timeout=timeout or yield_time_s)
            return _ended(done, max_output_tokens)
        try:
            process_id = await self._open_terminal(argv, timeout)
        except ProfileError as error:
            return _ended(_unstarted(error), max_output_tokens)
        wait = pty_types.clamp_pty_yield_time_ms(_milliseconds(yield_time_s, 10))
        return await self._read_terminal(process_id, wait, max_output_tokens)

    async def _open_terminal(self, argv: list[str], timeout: float | None) -> int:
        async with self._opening_terminal:
            if len(self._terminals) >= pty_types.PTY_PROCESSES_MAX:
                self._terminals = {n: t for n, t in self._terminals.items() if not t.has_ended}
            if len(self._terminals) >= pty_types.PTY_PROCESSES_MAX:
                raise ProfileError(f"{len(self._terminals)} terminals are open; end one first")
            process = await self._async.spawn(
                argv,
                terminal=True,
                timeout=adapting.shorter(self._jail, timeout),
                cwd=self._jail.workspace,
                env=self._env,
            )
            process_id = pty_types.allocate_pty_process_id(set(self._terminals))
            most = self._jail.profile.max_output or _MAX_UNREAD
            self._terminals[process_id] = Terminal(process, process_id, most)
            return process_id

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        self._terminal(session_id).type(chars)
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=_milliseconds(yield_time_s, 0.25), input_empty=not chars
        )
        return await self._read_terminal(session_id, wait, max_output_tokens)

    def _terminal(self, process_id: int) -> Terminal:
        return self._resolve_pty_session_entry(pty_processes=self._terminals, session_id=process_id)

    async def _read_terminal(self, process_id: int, wait: int, tokens: int | None) -> PtyExecUpdate:
        update = await self._terminal(process_id).read(wait, tokens)
        if update.process_id is None:
            self._terminals.pop(process_id, None)
        return update

    async def pty_terminate_all(self) -> None:
        async with self._opening_terminal:
            terminals, self._terminals = self._terminals, {}
        await asyncio.gather(*(terminal.close() for terminal in terminals.values()))

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        return ExposedPortEndpoint(host="127.0.0.1", port=self._jail.published[port])

    async def _persist_snapshot(self) -> None:
        """After a failed start the workspace may be half restored. The snapshot is the better."""
        if self._running:
            await super()._persist_snapshot()

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        """A script in the jail would compute it, and so could talk the SDK out of restoring."""
        return False

    async def persist_workspace(self) -> io.IOBase:
        """The workspace as a tar archive. Of a host's directory, what the jail can read."""
        options = [f"--exclude=./{path}" for path in self._persist_workspace_skip_relpaths()]
        if options:
            options.insert(0, "--no-wildcards")
        if not is_scratch(self._jail):
            options.append("--ignore-failed-read")
        async with self._archive() as archive:
            await self._exec_checked_nonzero("tar", "-cf", archive, *options, ".")
            return io.BytesIO(await self._async.read_file(archive, max_size=_MAX_ARCHIVE))

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        """Unpacked inside, so a hostile archive can do no more than a command."""
        content = bytearray()
        while chunk := cast("IO[bytes]", data).read(1 << 20):
            content += chunk
            if len(content) > _MAX_ARCHIVE:
                raise ProfileError(f"the archive is larger than {_MAX_ARCHIVE >> 20} MiB")
        async with self._archive() as archive:
            await self._async.write_file(archive, bytes(content))
            await self._exec_checked_nonzero("tar", "-xf", archive, "--no-same-owner")

    @contextlib.asynccontextmanager
    async def _archive(self) -> AsyncIterator[str]:
        """A file in the jail's /tmp, since a command's output is capped."""
        path = f"/tmp/workspace-{uuid.uuid4().hex}.tar"
        try:
            yield path
        finally:
            await self._async.remove(path, missing_ok=True)


def _milliseconds(seconds: float | None, default: float) -> int:
    return int(1000 * (default if seconds is None else seconds))


def _unstarted(error: ProfileError) -> ExecResult:
    return ExecResult(stdout=b"", stderr=f"jail: {error}".encode(), exit_code=adapting.UNSTARTED)


def _ended(result: ExecResult, max_tokens: int | None) -> PtyExecUpdate:
    output = result.stdout
    if output and result.stderr and not output.endswith(b"\n"):
        output += b"\n"
    text = (output + result.stderr).decode(errors="replace")
    text, tokens = pty_types.truncate_text_by_tokens(text, max_tokens)
    return PtyExecUpdate(None, text.encode(), result.exit_code, tokens)
