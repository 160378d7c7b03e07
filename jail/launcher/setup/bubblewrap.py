"""Waiting for the namespaces that bubblewrap makes. The fork server has started it."""

import contextlib
import os
import re
import signal
import socket
import time
from collections.abc import Callable

from jail import diagnosis
from jail.errors import SetupError
from jail.linux import proc
from jail.linux.calls import pidfd_open
from jail.linux.descriptors import closing, readable
from jail.linux.id_maps import IdMaps

PATIENCE = 15.0
_CHILD_PID = re.compile(rb'"child-pid": *(\d+)')  # Here, or each launcher would compile it.


def _wait(fd: int, longest: float, deadline: float) -> bool:
    if (left := deadline - time.monotonic()) <= 0:
        raise SetupError(diagnosis.HANG.format(PATIENCE))
    return readable(fd, min(left, longest))


def read_until(
    fd: int, until: bytes, deadline: float, idle: Callable[[], None] = lambda: None
) -> bytes:
    """Read up to `until`, or to the end."""
    data = b""
    while until not in data:
        if not _wait(fd, 0.05, deadline):
            idle()
        else:
            try:
                chunk = os.read(fd, 65536)
            except ConnectionResetError:
                break
            if not chunk:
                break
            data += chunk
    return data


class Progress:
    """The launcher's ends of bubblewrap's lifeline, `--info-fd` and `--userns-block-fd`."""

    def __init__(
        self, pid: int, lifeline: socket.socket, info: socket.socket, mapped: socket.socket
    ) -> None:
        self.pid, self._lifeline, self._info, self._mapped = pid, lifeline, info, mapped
        self._deadline, self._server = time.monotonic() + PATIENCE, os.getpid()

    def end_if_orphaned(self) -> None:
        """With the fork server dead, nobody else would clear bubblewrap up."""
        if os.getppid() != self._server:
            self._kill()
            os._exit(0)  # Without a word, so that the caller tries again with a new server.

    def _end_if_stuck(self) -> None:
        """If bubblewrap dies, with the server or alone, its child waits for ever for a go-ahead."""
        self.end_if_orphaned()
        if self._has_exited():
            self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)

    def _has_exited(self) -> bool:
        """Its pid is still its own, as the server reaps it only after the launcher."""
        with closing(pidfd_open(self.pid)) as pidfd:
            return readable(pidfd, 0)

    def wait_for_init(self, id_maps: IdMaps | None) -> int:
        """The pid of the jail's init, as soon as its user namespace has ids."""
        with self._info:
            info = read_until(self._info.fileno(), b"}", self._deadline, self._end_if_stuck)
        if not (match := _CHILD_PID.search(info)):
            self.wait_until_ready()
            raise SetupError(diagnosis.explain("it did not name its child"))
        with self._mapped:  # Closing it lets bubblewrap go on.
            try:
                if id_maps:
                    id_maps.apply(int(match[1]))
            except OSError as error:
                os.killpg(self.pid, signal.SIGKILL)
                raise SetupError(
                    f"cannot give the jail your subordinate ids: {error.strerror}; "
                    "see `jail doctor`"
                ) from None
        while not proc.read(int(match[1]), "gid_map"):
            self._end_if_stuck()
            if _wait(self._lifeline.fileno(), 0.001, self._deadline):
                break
        return int(match[1])

    def wait_until_ready(self) -> None:
        """The holder's echo shows that set-up is over, and that init is still the same process."""
        said = read_until(self._lifeline.fileno(), b"\0", self._deadline, self._end_if_stuck)
        if not said.endswith(b"\0"):
            self._end_if_stuck()
            raise SetupError(diagnosis.explain(said.decode(errors="replace").strip()))
