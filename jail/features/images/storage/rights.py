"""Acting on stored files as an image's root would.

They keep their modes, and other users' files have subordinate ids. So only root of a user namespace
can read, measure or delete them all. Bubblewrap makes that, as AppArmor may allow it no other
program, and nsenter joins it from outside, as AppArmor may deny capabilities to bubblewrap's child.
"""

import contextlib
import json
import os
import signal
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jail import diagnosis
from jail.errors import SetupError
from jail.linux import coreutils
from jail.linux.descriptors import closing
from jail.linux.id_maps import IdMaps

if TYPE_CHECKING:
    from subprocess import CompletedProcess


class Tools(NamedTuple):
    bwrap: str
    id_maps: IdMaps | None  # None if the user has no subordinate ids.


def tools() -> Tools:
    from jail.features.images import subordinate
    from jail.plan import bubblewrap, programs

    bwrap = programs.host_program("bwrap")
    if bwrap is None:
        raise SetupError(f"no bubblewrap (bwrap) that jail trusts is on PATH; {bubblewrap.INSTALL}")
    found = subordinate.find(programs.outside_a_plan())
    return Tools(bwrap, found if isinstance(found, IdMaps) else None)


@contextlib.contextmanager
def holder(using: Tools, flags: Sequence[str]) -> Iterator[int]:
    """Yields the pid of an idle process in the namespaces that bubblewrap makes with `flags`."""
    import socket
    import subprocess

    with contextlib.ExitStack() as stack:
        info, far_info, mapped, far_mapped = map(
            stack.enter_context, (*socket.socketpair(), *socket.socketpair())
        )
        words = [using.bwrap, "--unshare-user", "--uid", "0", "--gid", "0", "--die-with-parent"]
        words += ["--info-fd", str(far_info.fileno()), "--cap-drop", "ALL"]
        words += ["--userns-block-fd", str(far_mapped.fileno())] if using.id_maps else []
        process = subprocess.Popen(
            [*words, *flags, "--", "cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=coreutils.ENVIRONMENT,
            cwd="/",
            pass_fds=(far_info.fileno(), far_mapped.fileno()),
            bufsize=0,
            process_group=0,
        )
        stack.enter_context(process)
        stack.callback(_kill_group, process.pid)
        assert process.stdin and process.stdout
        far_info.close()
        described = b""
        while b"}" not in described and (more := info.recv(4096)):
            described += more
        pid = json.loads(described)["child-pid"] if described else 0
        if pid and using.id_maps:
            try:
                using.id_maps.apply(pid)
            except OSError as error:
                raise SetupError(f"cannot use your subordinate ids: {error.strerror}") from None
        mapped.close()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"\n")
        if (said := process.stdout.readline()) != b"\n":  # The echo shows that set-up is over.
            raise SetupError(diagnosis.explain(os.fsdecode(said).strip()))
        yield pid


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


class Root(NamedTuple):
    """A user namespace in which root is this user. A command needs `fd` under the same number."""

    fd: int

    def command(self, *words: str) -> list[str]:
        return [
            "nsenter",
            f"--user=/proc/self/fd/{self.fd}",
            "--preserve-credentials",
            "--",
            *words,
        ]

    def run(self, *words: str) -> "CompletedProcess[bytes]":
        return coreutils.run(*self.command(*words), fds=[self.fd])


@contextlib.contextmanager
def as_root(using: Tools | None = None) -> Iterator[Root]:
    with holder(using or tools(), ["--ro-bind", "/", "/"]) as pid:
        fd = os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)
    with closing(fd):
        yield Root(fd)


def remove(path: str, using: Tools | None = None) -> None:
    if coreutils.run("rm", "-rf", "--", path).returncode:
        with contextlib.suppress(SetupError), as_root(using) as root:
            if not root.run("rm", "-rf", "--", path).returncode:
                return
        coreutils.remove(path)  # On a host without user namespaces.


def size(path: str) -> int:
    """Bytes on disk."""
    done = coreutils.run("du", "-sk", "--", path)
    if done.returncode:
        with contextlib.suppress(SetupError), as_root() as root:
            done = root.run("du", "-sk", "--", path)
    return int(done.stdout.partition(b"\t")[0] or 0) * 1024
