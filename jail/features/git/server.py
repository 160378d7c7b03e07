"""Mounting private repositories and held directories, and finishing for a killed owner."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial

from jail.errors import JailError
from jail.features.git.messages import (
    AskIfOpen,
    CommandsPaused,
    MakeMounts,
    Mount,
    MountsFailed,
    MountsMade,
    OpenOrNot,
    PauseCommands,
)
from jail.launcher.setup import tree
from jail.linux import forks, mounts, namespaces, privileges
from jail.linux.descriptors import close_all, closing, readable, write_all
from jail.protocol.channel import Channel
from jail.protocol.message import Message
from jail.protocol.spec import GIT_FILES, Allow
from jail.server.helper import ServedJail
from jail.server.succession import Successor, Work
from jail.text import printable

_TIME_TO_PAUSE = 0.3  # A command that will not stop must not delay the cover on its repository.


class GitHelper(Successor):
    def take_request(
        self, jail: ServedJail | None, request: Message, init: int, fds: list[int]
    ) -> None:
        if jail and isinstance(request, MakeMounts) and request.marker:
            jail.facts.add(request)
            jail.helpers += [self] * (self not in jail.helpers)

        def work() -> None:
            owner = Channel.adopt(fds[0])
            if isinstance(request, PauseCommands):
                _pause(owner, init, fds[1])
                return
            assert isinstance(request, MakeMounts)
            try:
                owner.offer(MountsMade(_mount_all(request, init, fds[1])))
            except OSError as error:
                owner.offer(MountsFailed(printable(str(error))))

        if not isinstance(request, MakeMounts) or request.mounts:
            with contextlib.suppress(OSError):  # The owner sees the request's channel close.
                self.loop.watch_child(forks.start("jail-mount", work, fds))
        close_all(fds)

    def clear_up(self, jail: ServedJail) -> None:
        if request := jail.facts.get(MakeMounts):
            is_unfinished = partial(_has_marker, request.marker)
            work = Work("jail-recover", is_unfinished, partial(_recover, request.store))
            self.follow_owner(jail, work)


def _has_marker(marker: str) -> bool:
    """The jail's own, or a forked worker's, whose name begins like it. See `storage.writers`."""
    directory, name = os.path.split(marker)
    return any(each.startswith(name) for each in os.listdir(directory))


def _recover(store: str) -> None:
    from jail.features.git.storage import recovery

    recovery.finish_unattended(store)


def _pause(owner: Channel, init: int, pidfd: int) -> None:
    from jail.server.pausing import Pause

    with contextlib.suppress(JailError, OSError):  # The owner sees the channel close.
        namespaces.take_rights_over(init)
        pause = Pause(init)
        if readable(pidfd, 0):  # `init` has died, and so might be another.
            return
        try:
            pause.begin(_TIME_TO_PAUSE)
            owner.offer(CommandsPaused())
            while isinstance(asked := owner.receive()[0], AskIfOpen):
                pause.begin(_TIME_TO_PAUSE)
                owner.offer(OpenOrNot(pause.may_have_open(set(asked.inodes), _TIME_TO_PAUSE)))
        finally:
            pause.end()


def _mount_all(request: MakeMounts, init: int, pidfd: int) -> list[str]:
    os.chdir(request.store)  # The identity of --user cannot reach it by path.
    if request.account:
        privileges.become(*request.account)
    tree.enter_copy_of_host(init)
    wanted, missed = [Mount._make(each) for each in request.mounts], []
    executes = Allow.EXECUTE if request.may_execute else Allow.NOTHING
    allowed = {"write": Allow.WRITE | executes, "read": executes, "borrow": Allow.NOTHING}
    sources = {}
    for each in wanted:
        if each.kind in allowed:
            with contextlib.suppress(tree.Moved):
                sources[each] = tree.detached_copy(
                    tree.open_planned(each.source), allowed[each.kind], each.source
                )
    namespaces.setns(pidfd, namespaces.NEWNS)  # Fails if `init` has died, and so might be another.
    for each in wanted:
        try:
            _mount(each, sources.get(each))
        except tree.Moved:
            missed.append(each.target)
    return missed


def _mount(wanted: Mount, source: int | None) -> None:
    if wanted.kind == "pin":
        tree.pin_unseen(wanted.target)
    elif wanted.kind == "protect":
        tree.mount_on_itself(wanted.target, read_only=True)
    elif wanted.kind == "unmount":
        with contextlib.suppress(OSError):  # The host has replaced it, which took the mount along.
            mounts.detach(wanted.target)
    elif wanted.kind == "text":
        _write(os.path.basename(wanted.target), wanted.source)
    elif wanted.kind == "link":
        _make_directory(os.path.dirname(wanted.target))
        with _git_files() as top, contextlib.suppress(FileExistsError):
            os.symlink(wanted.source, os.path.relpath(wanted.target, GIT_FILES), dir_fd=top)
    elif source is None:
        raise tree.Moved(wanted.target)
    else:
        if wanted.kind == "borrow":
            _make_directory(wanted.target)
        tree.mount(wanted.target, source)


@contextlib.contextmanager
def _git_files() -> Iterator[int]:
    """The jail has that directory read-only, so this is a writable copy of its mount."""
    with closing(mounts.open_path(GIT_FILES)) as top, closing(mounts.open_tree(top)) as copy:
        mounts.make_writable(copy)
        yield copy


def _make_directory(path: str) -> None:
    with _git_files() as top:
        parts = path.removeprefix(f"{GIT_FILES}/").split("/")
        for depth in range(len(parts)):
            with contextlib.suppress(FileExistsError):
                os.mkdir("/".join(parts[: depth + 1]), 0o755, dir_fd=top)


def _write(name: str, text: str) -> None:
    with _git_files() as top:
        with closing(os.open("new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=top)) as fd:
            os.fchmod(fd, 0o644)
            write_all(fd, os.fsencode(text))
        os.rename("new", name, src_dir_fd=top, dst_dir_fd=top)
