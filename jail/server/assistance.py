"""Three ordinary calls that a wall would stop, and whom the fork server asks to help with each.

What is read from a command's memory is hostile and can be stale. It only chooses whom to ask:
- A rename is one that the filter allows anyway, so letting it go on risks nothing.
- A chmod with the set-gid bit never goes on. The launcher makes its own, on a directory alone.
- An apparent root's set-id chmod never goes on either. The launcher makes it without those bits.
- The owner judges its own copy of a git config that is being saved.
"""

import contextlib
import errno
import os
import re
import stat

from jail.launcher.confined.assisting import OWN_RENAME
from jail.linux import mounts, seccomp
from jail.linux.descriptors import close_all
from jail.linux.loop import Loop
from jail.linux.seccomp import Notification
from jail.protocol.channel import Channel
from jail.protocol.launcher import Assisted, CopyUp, SaveGitConfig, SetDirectoryMode, SetPlainMode
from jail.protocol.message import Message
from jail.protocol.spec import Renames, Syscalls

MODE_ARGUMENT = {"chmod": 1, "fchmod": 1, "fchmodat": 2}
_ALL_RENAMES = ("rename", "renameat", "renameat2")
_RENAME_OF_LIBC = "rename" if os.uname().machine == "x86_64" else "renameat"
_AT_FDCWD = 0xFFFFFF9C
_RENAME_EXCHANGE = 2
_PATH_MAX = 4096
_MOST_WAITING = 64
_OWN_DESCRIPTOR = rb"/(?:proc/self|proc/thread-self|dev)/fd/(\d{1,9})"
_NO_DIRECTORY = (errno.ENOTDIR, errno.ENOENT)


def trapped_renames(policy: Syscalls) -> set[str]:
    """Git saves its config with rename(3), so outside a stage the other calls cost nothing."""
    names = {Renames.GIT: (_RENAME_OF_LIBC,), Renames.STAGE: _ALL_RENAMES}
    return set(names.get(Renames(policy.renames), ())) - set(policy.deny)


class Assistance:
    """Never waits: each helper answers on a channel of its own, which the loop watches."""

    def __init__(self, loop: Loop, listener: int, launcher: Channel, policy: Syscalls) -> None:
        self._loop, self._listener, self._launcher = loop, listener, launcher
        self._is_staged = policy.renames == Renames.STAGE
        self.renames = trapped_renames(policy)
        self._chmods = MODE_ARGUMENT.keys() - set(policy.deny)
        self._is_apparent_root = policy.apparent_root
        self._waiting: set[Channel] = set()

    def rename(self, name: str, call: Notification, owner: Channel | None) -> bool:
        """Returns whether a helper has taken the call. If not, it should go on as it is."""
        if name == "renameat2" and call.arguments[5] == OWN_RENAME:
            return False
        first, second, third, fourth, flags, _ = call.arguments
        if name == "rename":
            places = [(_AT_FDCWD, first), (_AT_FDCWD, second)]
        else:
            places = [(first & 0xFFFFFFFF, second), (third & 0xFFFFFFFF, fourth)]
        with contextlib.suppress(OSError, OverflowError):
            old = read_text(call.pid, places[0][1])
            is_config = os.path.basename(old) in (b"config.lock", b"config.worktree.lock")
            if not is_config and not self._is_staged:
                return False
            old = _absolute(call.pid, places[0][0], old)
            swaps = name == "renameat2" and bool(flags & _RENAME_EXCHANGE)
            if not is_config and not swaps and not _may_be_directory(call.pid, old):
                return False
            new = _absolute(call.pid, places[1][0], read_text(call.pid, places[1][1]))
            if is_config and owner and old == new + b".lock" and not swaps:
                return self._ask(owner, SaveGitConfig(os.fsdecode(new)), call, "root")
            if self._is_staged:
                return self._ask(self._launcher, CopyUp(old, new, swaps), call, "root")
        return False

    def chmod(self, name: str, call: Notification) -> bool:
        """Returns whether the launcher has taken the call. If not, it must be refused."""
        if name not in self._chmods:
            return False
        position = MODE_ARGUMENT[name]
        mode = stat.S_IMODE(call.arguments[position] & 0xFFFF)
        if mode & stat.S_ISUID and not self._is_apparent_root:
            return False
        with contextlib.suppress(OSError, OverflowError):
            start = _AT_FDCWD if name == "chmod" else call.arguments[0] & 0xFFFFFFFF
            path = b"." if name == "fchmod" else read_text(call.pid, call.arguments[position - 1])
            if own := re.fullmatch(_OWN_DESCRIPTOR, path):  # As glibc's lchmod does.
                start, path = int(own[1]), b"."
            if path and self._is_apparent_root:
                plain = SetPlainMode(_through_proc(call.pid, start, path), mode)
                return self._ask(self._launcher, plain, call, "root")
            if not path or _is_not_directory(call.pid, _absolute(call.pid, start, path)):
                return False
            link = "root" if path.startswith(b"/") else _link(start)
            return self._ask(self._launcher, SetDirectoryMode(path, mode), call, link)
        return False

    def _ask(self, helper: Channel, request: Message, call: Notification, link: str) -> bool:
        """The helper gets the directory behind `link` in the caller's /proc directory."""
        if len(self._waiting) >= _MOST_WAITING:
            return False
        fds = [os.open(f"/proc/{call.pid}/{link}", os.O_PATH | os.O_DIRECTORY)]
        try:
            if not seccomp.is_waiting(self._listener, call):  # Its pid may be another's by now.
                return False
            near, far = Channel.pair()
            with far:  # If the offer is lost, `near` just closes.
                helper.offer(request, [far.fileno(), *fds])
        finally:
            close_all(fds)
        self._waiting.add(near)
        may_go_on = not isinstance(request, SetDirectoryMode | SetPlainMode)
        self._loop.watch(near.fileno(), lambda: self._answer(near, call, may_go_on))
        return True

    def _answer(self, channel: Channel, call: Notification, may_go_on: bool) -> None:
        reply = None
        with contextlib.suppress(OSError):
            reply, _ = channel.receive(wait=False)
        self._drop(channel)
        if isinstance(reply, Assisted):
            seccomp.finish(self._listener, call, reply.errno)
        else:
            seccomp.answer(self._listener, call, proceed=may_go_on)

    def _drop(self, channel: Channel) -> None:
        self._waiting.remove(channel)
        self._loop.forget(channel.fileno())
        channel.close()

    def close(self) -> None:
        for channel in list(self._waiting):
            self._drop(channel)


def read_text(pid: int, address: int) -> bytes:
    """Through /proc, where a page that only userfaultfd could supply is an error, not a wait."""
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, _PATH_MAX, address).partition(b"\0")[0]
    finally:
        os.close(memory)


def _link(directory: int) -> str:
    return "cwd" if directory == _AT_FDCWD else f"fd/{directory}"


def _absolute(pid: int, directory: int, path: bytes) -> bytes:
    if path.startswith(b"/"):
        return path
    return os.readlink(os.fsencode(f"/proc/{pid}/{_link(directory)}")) + b"/" + path


def _through_proc(pid: int, directory: int, path: bytes) -> bytes:
    """The path by which the launcher gets there, even to an open file that has no name."""
    if path.startswith(b"/"):
        return path
    with open(f"/proc/{pid}/status", "rb") as status:
        pid_in_jail = int(status.read().rpartition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1])
    start = os.fsencode(f"/proc/{pid_in_jail}/{_link(directory)}")
    return start if path == b"." else start + b"/" + path


def _error_as_directory(pid: int, path: bytes) -> int | None:
    """Asks only the kernel's cache, since a lookup can wait for a lock that a command holds."""
    root = os.open(f"/proc/{pid}/root", os.O_PATH)
    try:
        os.close(mounts.open_directory_in(root, path, cached=True))
    except OSError as error:
        return error.errno
    finally:
        os.close(root)
    return None


def _may_be_directory(pid: int, path: bytes) -> bool:
    return _error_as_directory(pid, path) not in _NO_DIRECTORY


def _is_not_directory(pid: int, path: bytes) -> bool:
    return _error_as_directory(pid, path) == errno.ENOTDIR
