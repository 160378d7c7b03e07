"""The calls through which planning reaches the operating system.

`Host` resolves and remembers; a `Machine` only makes one call for each question. So a test can put
another machine under a `Host`, and plan for a layout that this one does not have.
"""

import os
import pwd
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

from jail import places
from jail.linux import inodes
from jail.linux.descriptors import closing


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


class Places(NamedTuple):
    home: str
    config_home: str
    state_dir: str


class Capacity(NamedTuple):
    memory: int
    cpus: int


class Answer(NamedTuple):
    succeeded: bool
    output: bytes


class Machine:
    """The real one. The methods on files raise OSError as their system calls do."""

    def uid(self) -> int:
        return os.getuid()

    def variable(self, name: str) -> str | None:
        return os.environ.get(name)

    def variable_names(self) -> list[str]:
        return list(os.environ)

    def capacity(self) -> Capacity:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Capacity(memory, len(os.sched_getaffinity(0)))

    def places(self) -> Places:
        return Places(places.home(), places.config_home(), os.path.abspath(places.state_dir()))

    def profile_dirs(self) -> tuple[str, ...]:
        return places.profile_dirs()

    def own_account(self) -> Account:
        uid = os.getuid()
        try:
            name = pwd.getpwuid(uid).pw_name
        except KeyError:
            name = "jail"
        return Account(name, uid, os.getgid(), (), places.account_home(uid))

    def account(self, user: str) -> Account | None:
        """The account with this name or number."""
        try:
            entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        except (KeyError, OverflowError):
            return None
        groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
        return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir)

    def lstat(self, path: str) -> os.stat_result:
        return os.lstat(path)

    def lexists(self, path: str) -> bool:
        return os.path.lexists(path)

    def readlink(self, path: str) -> str:
        return os.readlink(path)

    def access(self, path: str, mode: int) -> bool:
        return os.access(path, mode)

    def directory_identity(self, path: str) -> str | None:
        return inodes.directory_identity(path)

    def read(self, path: str, limit: int, offset: int) -> bytes:
        """It follows no link at the end, and does not wait if the file has become a FIFO."""
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
        with closing(fd):
            return os.pread(fd, limit, offset)

    def links(self, directory: str) -> list[tuple[str, str]]:
        with os.scandir(directory) as found:
            return [(entry.name, os.readlink(entry.path)) for entry in found if entry.is_symlink()]

    def regular_files(self, directory: str) -> list[str]:
        with os.scandir(directory) as found:
            return [entry.name for entry in found if entry.is_file(follow_symlinks=False)]

    def entries(
        self, directory: str, *, enter: bool = False
    ) -> Generator[tuple[str, bool], None, None]:
        """Each name in `directory`, which must not be a link, and whether it is a directory.

        With `enter`, it is an error if the names can be listed but their files not reached.
        """
        with closing(os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)) as fd:
            if enter:
                os.stat(".", dir_fd=fd)
            with os.scandir(fd) as entries:
                for entry in entries:
                    yield entry.name, _is_directory(entry, must_know=enter)

    def listing(self, directory: str) -> tuple[dict[str, bool], dict[str, str]]:
        """All its `entries`, and the text of each link among them, in one pass."""
        entries, links = {}, {}
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        with closing(fd), os.scandir(fd) as found:
            for entry in found:
                try:
                    entries[entry.name] = entry.is_dir(follow_symlinks=False)
                    if entry.is_symlink():
                        links[entry.name] = os.readlink(entry.name, dir_fd=fd)
                except OSError:  # It has just changed, and so has the directory's ctime.
                    entries[entry.name] = False
        return entries, links

    def run(
        self, command: Sequence[str], env: Mapping[str, str], stdin: bytes, seconds: float
    ) -> Answer | None:
        """Run a program in the root directory. None if it did not finish in time."""
        import subprocess

        try:
            done = subprocess.run(
                command, cwd="/", env=env, input=stdin, capture_output=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            return None
        return Answer(done.returncode == 0, done.stdout)


def _is_directory(entry: os.DirEntry[str], *, must_know: bool) -> bool:
    """On a filesystem whose listings lack the types, this takes an lstat, which can fail."""
    try:
        return entry.is_dir(follow_symlinks=False)
    except OSError:
        if must_know:
            raise
        return False
