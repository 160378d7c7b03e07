"""The file methods of `Jail`. The kernel resolves each path inside the jail."""

import errno
import sys

from jail.api import arguments
from jail.client import files
from jail.client.link import Link
from jail.errors import ProfileError
from jail.policy import calls, schema, values
from jail.policy.options import StrPath
from jail.result import FileInfo, Transfer

User = str | int | None  # Of the image. None is the one that commands run as.
_MAX_DOWNLOAD = 1 << 30


class FileMethods:
    """Each does what a command could do, and raises DeniedError or the usual OSError."""

    _link: Link

    def _as(self, user: User) -> Link:
        return self._link if user is None else files.AsUser(self._link, calls.checked_user(user))

    def read_file(
        self, path: StrPath, *, max_size: int | str = files.MAX_READ, user: User = None
    ) -> bytes:
        """Read a regular file."""
        most = schema.checked(values.size(0), max_size, "max_size")
        return files.read(
            self._as(user), arguments.path(path), sys.maxsize if most is None else most
        )

    def write_file(
        self, path: StrPath, data: str | bytes, *, mode: int | None = None, user: User = None
    ) -> None:
        """Replace a file's content, making its parents if need be. `mode` sets its permissions."""
        if mode is not None and not (type(mode) is int and 0 <= mode <= 0o777):
            raise ProfileError(f"mode: {mode!r} is not a number from 0 to 0o777")
        files.write(self._as(user), arguments.path(path), arguments.encoded(data), mode)

    def list_dir(
        self, path: StrPath = ".", *, mark_directories: bool = False, user: User = None
    ) -> list[str]:
        """The sorted names in a directory. Marked ones end in /."""
        return files.list_names(self._as(user), arguments.path(path), mark_directories)

    def stat(self, path: StrPath, *, follow_links: bool = True, user: User = None) -> FileInfo:
        return files.stat(self._as(user), arguments.path(path), follow_links)

    def exists(self, path: StrPath, *, user: User = None) -> bool:
        """As `os.path.exists` in a command: what the jail does not have does not exist."""
        return files.mode(self._as(user), arguments.path(path)) is not None

    def make_dir(
        self, path: StrPath, *, parents: bool = True, exist_ok: bool = True, user: User = None
    ) -> None:
        files.make_dir(self._as(user), arguments.path(path), parents, exist_ok)

    def remove(
        self, path: StrPath, *, recursive: bool = False, missing_ok: bool = False, user: User = None
    ) -> None:
        """Remove a file, a link or an empty directory; with `recursive`, any directory."""
        try:
            files.remove(self._as(user), arguments.path(path), recursive)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rename(self, path: StrPath, target: StrPath, *, user: User = None) -> None:
        """As `mv -T`: between mounts it copies, and then removes."""
        from jail.client.copying import move

        old, new = arguments.path(path), arguments.path(target)
        try:
            files.call(self._as(user), "rename", old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            move(self._as(user), old, new)

    def upload(self, source: StrPath, target: StrPath = ".", *, user: User = None) -> Transfer:
        """Copy a host file in, or a host directory's content into the directory `target`."""
        from jail.api import transfers

        return transfers.upload(self._as(user), arguments.path(source), arguments.path(target))

    def download(
        self,
        source: StrPath,
        target: StrPath,
        *,
        max_size: int | str = _MAX_DOWNLOAD,
        max_entries: int = files.MAX_ENTRIES,
        as_is: bool = False,
        user: User = None,
    ) -> Transfer:
        """Copy a file out, or a directory's content into the host directory `target`.

        Nothing is written outside `target`. `skipped` lists what was unsafe to bring.
        To merge a directory into one that has content, end `source` with a slash.
        `as_is` ignores your umask, and brings each `.git`, whose hooks your git would run.
        """
        from jail.api import transfers
        from jail.client.copying import Bounds

        bounds = Bounds(schema.checked(values.size(0), max_size, "max_size"), max_entries)
        paths = arguments.path(source), arguments.path(target)
        return transfers.download(self._as(user), *paths, bounds, as_is is True)
