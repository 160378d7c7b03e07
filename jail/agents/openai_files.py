"""The file operations of an OpenAI Agents SDK session, on a jail's file methods."""

import contextlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from agents.sandbox import errors
from agents.sandbox.files import EntryKind, FileEntry
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.types import ExecResult, Permissions, User

from jail import AsyncJail, FileInfo
from jail.agents import adapting
from jail.errors import DeniedError, ProfileError

ONE_USER = "a jail has one user; leave out run_as, users and groups"
_FAILURES = (DeniedError, OSError, ProfileError)
_KINDS = {"file": EntryKind.FILE, "directory": EntryKind.DIRECTORY, "link": EntryKind.SYMLINK}


def refuse_user(user: str | User | None) -> None:
    if user is not None:
        raise ProfileError(ONE_USER)


class Files(BaseSandboxSession):
    _async: AsyncJail

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        refuse_user(user)
        try:
            return io.BytesIO(await self._async.read_file(self.normalize_path(path)))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except _FAILURES as error:
            failure = errors.WorkspaceArchiveReadError(path=path, cause=error, retryable=False)
            raise _explained(failure, error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        refuse_user(user)
        try:
            await self._async.write_file(self.normalize_path(path, for_write=True), data.read())
        except _FAILURES as error:
            failure = errors.WorkspaceArchiveWriteError(path=path, cause=error, retryable=False)
            raise _explained(failure, error) from error

    async def ls(self, path: Path | str, *, user: str | User | None = None) -> list[FileEntry]:
        refuse_user(user)
        top = self.normalize_path(path)
        with _failing_as("ls", top):
            info = await self._async.stat(top, follow_links=False)
            if info.kind != "directory":
                return [self._entry(top, info)]
            found = []
            for name in await self._async.list_dir(top):
                with contextlib.suppress(FileNotFoundError, DeniedError):  # Gone, or hidden.
                    info = await self._async.stat(top / name, follow_links=False)
                    found.append(self._entry(top / name, info))
            return found

    def _entry(self, path: Path, info: FileInfo) -> FileEntry:
        owner, group = (0, 0) if self._async.profile.root else _ids_inside()
        mode = info.mode | stat.S_IFDIR if info.kind == "directory" else info.mode
        return FileEntry(
            path=str(path),
            permissions=Permissions.from_mode(mode),
            owner=str(owner),
            group=str(group),
            size=info.size,
            kind=_KINDS.get(info.kind, EntryKind.OTHER),
        )

    async def mkdir(
        self, path: Path | str, *, parents: bool = False, user: str | User | None = None
    ) -> None:
        refuse_user(user)
        path = self.normalize_path(path, for_write=True)
        with _failing_as("mkdir", path):
            await self._async.make_dir(path, parents=parents, exist_ok=parents)

    async def rm(
        self, path: Path | str, *, recursive: bool = False, user: str | User | None = None
    ) -> None:
        refuse_user(user)
        path = self.normalize_path(path, for_write=True)
        with _failing_as("rm", path):
            await self._async.remove(path, recursive=recursive, missing_ok=recursive)

    async def mv(
        self, source: Path | str, destination: Path | str, *, user: str | User | None = None
    ) -> None:
        refuse_user(user)
        source = self.normalize_path(source, for_write=True)
        destination = self.normalize_path(destination, for_write=True)
        with _failing_as("mv", source, destination):
            if (await self._async.stat(source, follow_links=False)).kind not in ("file", "link"):
                raise ProfileError(f"cannot move {source}: it is neither a file nor a link")
            await self._async.rename(source, destination)


def _reason(error: Exception) -> str:
    return adapting.refusal(error) if isinstance(error, DeniedError) else str(error)


@contextlib.contextmanager
def _failing_as(*command: str | Path) -> Iterator[None]:
    """The SDK's own methods run this command, so its callers expect that command's failure."""
    try:
        yield
    except _FAILURES as error:
        stderr = _reason(error).encode(errors="backslashreplace")
        result = ExecResult(stdout=b"", stderr=stderr, exit_code=1)
        raise errors.ExecNonZeroError(result, command=command) from error


def _explained(failure: errors.SandboxError, cause: Exception) -> errors.SandboxError:
    """The SDK's message, which is all that a model sees, speaks only of an archive."""
    failure.message = _reason(cause)
    failure.args = (failure.message,)
    return failure


def _ids_inside() -> tuple[int, int]:
    """A jail keeps its caller's user and group, unless they are root's."""
    if os.getuid() == 0:
        return 1000, 1000
    return os.getuid(), os.getgid() or os.getuid()
