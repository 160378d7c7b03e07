"""The fork server's watch over one jail's covers.

It is here and not in the caller, which may be busy or suspended while its user edits a file.
"""

import contextlib
import errno
import os
import signal
import stat
import time

from jail.features.covers import messages
from jail.features.covers.messages import Cover
from jail.features.covers.server import remount
from jail.features.covers.server.watches import Watches
from jail.linux import forks, mounts, privileges
from jail.linux.calls import pidfd_send_signal
from jail.linux.descriptors import close_all, closing, readable
from jail.linux.loop import Loop
from jail.linux.proc import Ids
from jail.plan.rules import ancestors, within
from jail.protocol.channel import Channel
from jail.protocol.launcher import Packed
from jail.protocol.message import Message
from jail.protocol.spec import CoverKind
from jail.server.helper import Helper, ServedJail
from jail.text import printable

# Closing an inotify instance takes milliseconds, so a jail that ends sooner is never watched.
_FIRST_LOOK = 0.015
_POLL = 0.02  # At the least, for a directory that cannot be watched.
_REST_PER_POLL = 30  # In multiples of the CPU time that a poll takes.
_REST = 0.005  # Between remounts, which are outside the jail's CPU limit.
_BATCH = 128


class CoverHelper(Helper):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._watches, self._keepers = Watches(loop), list[CoverKeeper]()

    def take_request(
        self, jail: ServedJail | None, request: Message, init: int, fds: list[int]
    ) -> None:
        assert isinstance(request, messages.KeepCovers)
        owner = Channel.adopt(fds[0])
        keeper = CoverKeeper(self.loop, self._watches, owner, (init, fds[1]), request.account)
        keeper.add(request.covers, launched_ns=request.began_ns)
        self._keepers = [each for each in self._keepers if not each.ended] + [keeper]

    def due(self) -> float | None:
        return min((keeper.due for keeper in self._keepers if keeper.due), default=None)

    def look(self) -> None:
        for keeper in self._keepers:
            if keeper.due and keeper.due <= time.monotonic():
                keeper.look()


class CoverKeeper:
    """The owner sends covers to add, with a socket if it waits. It is told what was covered."""

    def __init__(
        self,
        loop: Loop,
        watches: Watches,
        owner: Channel,
        init: tuple[int, int],
        account: Ids | None,
    ) -> None:
        self._loop, self._watches, self._owner, self._account = loop, watches, owner, account
        self._init, self._pidfd = init
        self._root: int | None = None
        self._covers: dict[str, Cover] = {}
        self._below: dict[str, set[str]] = {}  # The targets at or below each path.
        self._watched: dict[str, int] = {}
        self._pinned: set[tuple[int, int]] = set()  # Inodes, as `pin_unseen` leaves no trace.
        self._launched: dict[str, int] = {}  # A time before the launcher made each, or 0.
        self._suspect: set[str] = set()
        self._outdated: set[str] = set()  # These are to read as something else now.
        self._waiting: list[int] = []
        self._host_edited = False
        self._is_remounting = self._is_polling = False
        self.due: float | None = time.monotonic() + _FIRST_LOOK
        self.ended = False
        loop.watch(owner.fileno(), self._take_request)
        loop.watch(self._pidfd, self._end)

    def add(self, covers: list[Packed], *, launched_ns: int = 0) -> None:
        for cover in map(Cover.unpacked, covers):
            if self._covers.get(cover.target, cover).content != cover.content:
                self._outdated.add(cover.target)
            self._launched[cover.target] = launched_ns
            self._covers[cover.target] = cover
            self._suspect.add(cover.target)
            for path in (cover.target, *ancestors(cover.target), "/"):
                self._below.setdefault(path, set()).add(cover.target)

    def _take_request(self) -> None:
        try:
            request, fds = self._owner.receive()
        except OSError:  # Out of descriptors.
            request = None
        if not isinstance(request, messages.AddCovers):
            self._end()
            return
        self.add(request.covers)
        if fds:  # The owner is about to start a command, and an event may still be on its way.
            self._waiting += fds
            self._suspect.update(self._covers)
        self.look(watch=not fds)

    def _notice(self, path: str) -> None:
        if path in self._below:
            self._suspect |= self._below[path]
            self._host_edited = True
            self.due = time.monotonic()

    def look(self, *, watch: bool = True) -> None:
        """Check the suspect covers, and start a child to mount those that are lost."""
        if self._is_remounting:  # Check again when the remount process exits.
            self.due = None
            return
        began = time.thread_time()
        try:
            self._look(watch)
        except OSError as error:
            self._tell_failure(error)
            self._end()
        if watch and self.due and self._is_polling and not self._is_remounting:
            self.due += (time.thread_time() - began) * _REST_PER_POLL

    def _look(self, watch: bool) -> None:
        if self._root is None:
            self._root = os.open(f"/proc/{self._init}/root", os.O_PATH)
        suspects = [self._covers[target] for target in sorted(self._suspect, reverse=True)]
        if watch:  # Before checking, so that no replacement falls in between.
            self._suspect = self._watch(self._root, suspects)
            self.due = time.monotonic() + _POLL if self._suspect else None
        lost: list[Cover] = []
        for cover in suspects:
            if len(lost) == _BATCH:
                self._suspect.add(cover.target)
            elif cover.target in self._outdated or self._is_lost(self._root, cover):
                lost.append(cover)
        if lost:
            self._start_remounter(lost)
            return
        if self._host_edited:
            self._owner.offer(messages.Covered([]))
        self._host_edited = False
        self._release(len(self._waiting))

    def _watch(self, root: int, covers: list[Cover]) -> set[str]:
        """Watch the directories above each cover. Returns the targets that must be polled."""
        unwatched, done = set[str](), set[str]()
        for cover in covers:
            above = [path for path in ancestors(cover.target) if within(path, cover.grant)]
            for directory in reversed(above):
                try:
                    if directory not in done:
                        self._watch_directory(root, directory, cover)
                        done.add(directory)
                except OSError as error:
                    if error.errno not in mounts.NOTHING_THERE:
                        unwatched.add(cover.target)
                        self._tell_unwatched(error)
        return unwatched

    def _tell_unwatched(self, error: OSError) -> None:
        limits = {errno.EMFILE: "max_user_instances", errno.ENOSPC: "max_user_watches"}
        if not self._is_polling and error.errno in limits:
            self._owner.offer(messages.CoversPolled(limits[error.errno]))
        self._is_polling = self._is_polling or error.errno in limits

    def _watch_directory(self, root: int, directory: str, cover: Cover) -> None:
        if cover.is_overlaid:  # An overlay does not report what the host does beneath it.
            fd = mounts.open_path(cover.source.removesuffix(cover.target.removeprefix(directory)))
        else:
            fd = mounts.open_path(f".{directory}/.", root)
        with closing(fd):
            if not stat.S_ISDIR(os.fstat(fd).st_mode):
                return
            watch = self._watches.add(fd, directory, self._notice)
        if self._watched.get(directory, watch) != watch:
            self._watches.remove(self._watched[directory], directory, self._notice)
        self._watched[directory] = watch

    def _is_lost(self, root: int, cover: Cover) -> bool:
        try:
            found = remount.exposed(root, cover)
        except PermissionError:  # A command's chmod cannot keep the remounter out.
            return True
        if found and cover.kind == CoverKind.PIN and stat.S_ISDIR(found.st_mode):
            is_new = (found.st_dev, found.st_ino) not in self._pinned
            self._pinned.add((found.st_dev, found.st_ino))
            # One that has not been moved since then is the one that the launcher pinned.
            return is_new and found.st_ctime_ns >= self._launched[cover.target]
        return found is not None

    def _start_remounter(self, lost: list[Cover]) -> None:
        answered = len(self._waiting) if len(lost) < _BATCH else 0

        def finished(status: int) -> None:
            self._is_remounting = False
            if status:
                self._end()
            elif not self.ended:
                self._release(answered)
                if self._suspect:
                    self.due = time.monotonic() + _REST

        keep = [self._owner.fileno(), self._pidfd]
        outdated = self._outdated & {cover.target for cover in lost}
        self._outdated -= outdated
        pid = forks.start("jail-remount", lambda: self._remount(lost, outdated), keep)
        self._loop.watch_child(pid, finished)
        self._is_remounting, self._host_edited = True, False

    def _remount(self, lost: list[Cover], outdated: set[str]) -> None:
        try:
            if self._account:
                privileges.become(*self._account)
            covered = remount.remount(lost, outdated, self._init, self._pidfd)
            self._owner.offer(messages.Covered(covered))
        except OSError as error:
            self._tell_failure(error)
            raise

    def _release(self, count: int) -> None:
        """The owner waits for each of these sockets to close."""
        close_all(self._waiting[:count])
        del self._waiting[:count]

    def _tell_failure(self, error: OSError) -> None:
        if not readable(self._pidfd, 0):  # If the jail has ended, that is why.
            self._owner.offer(messages.CoversFailed(printable(str(error))))

    def _end(self) -> None:
        """A jail whose covers are no longer kept must not run on."""
        if self.ended:
            return
        self.ended, self.due = True, None
        with contextlib.suppress(ProcessLookupError):
            pidfd_send_signal(self._pidfd, signal.SIGKILL)
        for directory, watch in self._watched.items():
            self._watches.remove(watch, directory, self._notice)
        self._loop.forget(self._owner.fileno())
        self._loop.forget(self._pidfd)
        self._owner.close()
        os.close(self._pidfd)
        if self._root is not None:
            os.close(self._root)
        self._release(len(self._waiting))
