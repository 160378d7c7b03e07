"""A workspace for Pydantic AI. Each environment is a named jail, and its ref holds the name."""

import contextlib
import errno
import functools
import math
import os
import posixpath
import re
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from jail import AsyncJail, Jail, Profile, Reason
from jail.agents import adapting
from jail.errors import DeniedError, SetupError

with adapting.extra("pydantic-ai", "pydantic_ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.workspaces import (
        CommandResult,
        FileEntry,
        WorkspaceOutputLimitError,
        WorkspaceRef,
        WorkspaceTimeoutError,
        WorkspaceUnavailableError,
    )

import anyio.to_thread

__all__ = ["JailWorkspace", "JailWorkspaceBackend"]

T = TypeVar("T")
StrPath = str | os.PathLike[str]

_PROVIDER = "jail"
_NAME_PREFIX = "pydantic-ai-"
_MAX_LINKS = 40  # As the kernel.


class JailWorkspaceBackend:
    """Starts a named jail at its first use, or attaches to the one that `ref` names.

    The other arguments are those of `Jail.start`. The jail lasts until `stop`, or until it is idle.
    """

    def __init__(
        self,
        profile: StrPath | Profile = "task",
        workspace: StrPath | None = None,
        *,
        ref: WorkspaceRef | None = None,
        idle: float | str | None = "1h",
        **options: Any,
    ) -> None:
        if ref is not None and ref.provider != _PROVIDER:
            raise ValueError(f"the ref is for the provider {ref.provider!r}, not {_PROVIDER!r}")
        self._start = functools.partial(
            Jail.start, profile=profile, workspace=workspace, idle=idle, **options
        )
        self._ref = ref
        self._jail: Jail | None = None
        self._opening = threading.Lock()

    @classmethod
    def of(cls, jail: Jail | AsyncJail) -> Self:
        """Serves a jail that is open already. Its ref can be attached to only if it has a name."""
        opened, _ = adapting.both(jail)
        backend = cls(ref=WorkspaceRef(provider=_PROVIDER, id=opened.name or opened.id))
        backend._jail = opened
        return backend

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    def _open(self) -> Jail:
        """Runs in a thread, which records the ref even if the caller is cancelled meanwhile."""
        with self._opening:
            if self._jail is None and self._ref is not None:
                self._jail = Jail.connect(self._ref.id)
            elif self._jail is None:
                name = _NAME_PREFIX + secrets.token_hex(16)
                self._jail = self._start(name=name)
                self._ref = WorkspaceRef(provider=_PROVIDER, id=name)
            return self._jail

    async def _call(self, work: Callable[[Jail], T]) -> T:
        with _errors():
            return await anyio.to_thread.run_sync(lambda: work(self._open()))

    async def stop(self) -> None:
        """End the jail for every backend that is attached to it, if there still is one."""
        if self._ref is not None:
            with contextlib.suppress(SetupError):
                await anyio.to_thread.run_sync(lambda: self._open().stop())

    async def working_dir(self) -> str:
        return await self._call(lambda jail: _realpath(jail, jail.workspace))

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=None, shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments shell=False")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout must be a positive number of seconds, or None")
        argv = ["sh", "-c", command] if isinstance(command, str) else command
        jail, limit = await self._call(lambda jail: (jail, adapting.shorter(jail, timeout)))
        with _errors():
            result = await AsyncJail.of(jail).run(argv, cwd=cwd, env=env, timeout=limit, text=True)
        remarks = adapting.remarks(result)
        output = {"stdout": result.stdout, "stderr": result.stderr}
        if result.aborted:
            raise WorkspaceUnavailableError("; ".join(result.warnings))
        if result.status == "timeout":
            raise WorkspaceTimeoutError(remarks.strip(), **output)
        if result.truncated:
            cap = jail.profile.max_output or 0
            raise WorkspaceOutputLimitError(f"the output passed {cap} bytes", limit=cap, **output)
        return CommandResult(
            exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr + remarks
        )

    async def read_bytes(self, path: str) -> bytes:
        return await self._call(lambda jail: jail.read_file(path))

    async def write_bytes(self, path: str, data: bytes) -> None:
        await self._call(lambda jail: jail.write_file(path, data))

    async def stat(self, path: str) -> FileEntry:
        info = await self._call(lambda jail: jail.stat(path))
        size = info.size if info.kind == "file" else None
        is_dir = info.kind == "directory"
        return FileEntry(name=posixpath.basename(path), path=path, is_dir=is_dir, size=size)

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        return await self._call(lambda jail: [_entry(jail, path, n) for n in jail.list_dir(path)])

    async def make_dir(self, path: str) -> None:
        await self._call(lambda jail: jail.make_dir(path))

    async def remove(self, path: str) -> None:
        await self._call(lambda jail: _remove(jail, path))

    async def exists(self, path: str) -> bool:
        return await self._call(lambda jail: jail.exists(path))

    async def realpath(self, path: str) -> str:
        return await self._call(lambda jail: _realpath(jail, path))

    async def move(self, src: str, dst: str) -> None:
        await self.make_dir(posixpath.dirname(dst))
        await self._call(lambda jail: jail.rename(src, dst))


class JailWorkspace(AbstractCapability[Any]):
    """Gives each conversation a jail. Takes the arguments of `JailWorkspaceBackend`, but `ref`."""

    def __init__(
        self, profile: StrPath | Profile = "task", workspace: StrPath | None = None, **options: Any
    ) -> None:
        super().__init__()
        self._backend = functools.partial(JailWorkspaceBackend, profile, workspace, **options)

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> JailWorkspaceBackend | None:
        # A ref comes from message history, which a client may have written. It must not lead to
        # a jail that the user named, such as `work`, whose grants may be wider.
        if ref is None or (
            ref.provider == _PROVIDER and re.fullmatch(_NAME_PREFIX + "[0-9a-f]{32}", ref.id)
        ):
            return self._backend(ref=ref)
        return None


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise WorkspaceUnavailableError(str(error)) from error
    except DeniedError as error:
        if isinstance(error, PermissionError):
            raise
        number = errno.EFBIG if error.reason is Reason.TOO_LARGE else errno.EINVAL
        raise OSError(number, str(error)) from error


def _entry(jail: Jail, directory: str, name: str) -> FileEntry:
    """Without `stat`, for which a hidden file or a link out of the jail would be a refusal."""
    path = posixpath.join(directory, name)
    return FileEntry(name=name, path=path, is_dir=jail.exists(f"{path}/."), size=None)


def _remove(jail: Jail, path: str) -> None:
    parent, name = posixpath.split(path.rstrip("/"))
    target = posixpath.normpath(posixpath.join(_realpath(jail, parent or "/"), name))
    if posixpath.commonpath([target, _realpath(jail, jail.workspace)]) == target:
        raise ValueError(f"cannot remove {path!r}: it holds the working directory")
    jail.remove(target, recursive=True)


def _realpath(jail: Jail, path: str) -> str:
    """As `os.path.realpath`, with the jail's links. It needs no program."""
    resolved, links = "/", 0
    pending = posixpath.join(jail.workspace, path).split("/")
    while pending:
        step = posixpath.normpath(posixpath.join(resolved, pending.pop(0)))
        link = None if step == resolved else _link(jail, step)
        if link is None:
            resolved = step
            continue
        links += 1
        if links > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        if posixpath.isabs(link):
            resolved = "/"
        pending[:0] = link.split("/")
    return resolved


def _link(jail: Jail, path: str) -> str | None:
    try:
        return jail.stat(path, follow_links=False).link
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
