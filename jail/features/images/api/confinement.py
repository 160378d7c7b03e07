"""Starting the unpacker in a jail of its own, and hearing from it.

No profile can grant a directory in jail's state, so this jail is built here. It has new
namespaces, no network and no capability. It sees the system's programs, Python and the source
read-only, and can write one empty directory. Once loaded, it can only make calls on files.
"""

import collections
import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jail import diagnosis, version
from jail.errors import JailError, SetupError
from jail.features.images.storage import config
from jail.linux import mounts
from jail.linux.descriptors import closing
from jail.plan import bubblewrap, new_python, programs, system

_CALLS = """
read pread64 write lseek close open openat openat2 fcntl ioctl dup getdents64 stat lstat fstat
newfstatat statx mkdir mkdirat unlink unlinkat rmdir symlinkat linkat fchmod fchmodat ftruncate
utimensat mmap munmap mremap mprotect madvise brk futex getrandom getpid clock_gettime
rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack exit exit_group
"""
_MAX_LINE = 8 * config.MAX_JSON
_OTHER_LINES_KEPT = 10
_START = """
import sys
sys.path.append("/code")
from jail.features.images.unpacker_confined import unpacker
unpacker.main()
"""


def command(source: str, work: str, code: str = _START) -> list[str]:
    bwrap = programs.host_program("bwrap")
    if bwrap is None:
        raise SetupError(f"no bubblewrap (bwrap) that jail trusts is on PATH; {bubblewrap.INSTALL}")
    words = [bwrap, *(f"--unshare-{name}" for name in ("user", "pid", "net", "ipc", "uts"))]
    words += ["--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += ["--proc", "/proc", "--remount-ro", "/proc"]
    # Outside a virtual environment, whose other packages it does not need.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    prefixes = dict.fromkeys([os.path.realpath(sys.base_prefix), sys.base_prefix])
    visible = [*system.DIRECTORIES, "/etc/ld.so.cache", *new_python.library_path().split(":")]
    visible += (f"{prefix}/{name}" for prefix in prefixes for name in ("lib", "lib64"))
    for path in dict.fromkeys(filter(None, [*visible, python])):
        if not path.startswith("/usr/"):
            words += ["--ro-bind-try", path, path]
    zstandard = new_python.import_roots(["zstandard"])[-1] + "/zstandard"
    words += ["--ro-bind", os.path.dirname(version.__file__), "/code/jail"]
    words += ["--ro-bind", zstandard, "/code/zstandard"]
    words += ["--ro-bind", source, "/source", "--bind", work, "/work", "--remount-ro", "/"]
    return [*words, "--chdir", "/", "--", python, "-I", "-S", "-B", "-X", "utf8", "-c", code]


@functools.cache
def system_call_filter() -> bytes:
    from jail.linux import bpf

    return bpf.compile_filter((name, "allow", ()) for name in _CALLS.split())


def _why_it_ended(last_lines: list[str]) -> JailError:
    if not last_lines:
        return JailError("the unpacker was killed, perhaps for lack of memory")
    for line in last_lines:
        if line.startswith("bwrap:"):
            return SetupError(diagnosis.explain(line))
    return JailError(f"the unpacker failed: {last_lines[-1]!r}")


class Unpacker:
    """Everything that it says is hostile, in case the source has taken it over."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self._input, self._output = process.stdin, process.stdout

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `_receive` then says why it ended.
            os.write(self._input.fileno(), json.dumps(message).encode() + b"\n")

    def _receive(self) -> dict[str, Any]:
        """Other lines, such as a warning from Python, matter only if no message follows them."""
        other_lines = collections.deque[str](maxlen=_OTHER_LINES_KEPT)
        while line := self._output.readline(_MAX_LINE):
            try:
                message = dict(json.loads(line))
            except (ValueError, TypeError, RecursionError):
                other_lines.append(line[:500].decode(errors="replace").strip())
                continue
            if "error" in message:
                raise JailError(f"{message['error']!s:.1000}")
            return message
        raise _why_it_ended(list(other_lines))

    def config(self) -> config.Config:
        return config.parse(self._receive().get("config"))

    def unpack(self, on_progress: Callable[[int, int], object]) -> None:
        """Fill `files` in its directory."""
        self.send("go")
        while "done" not in (message := self._receive()):
            match message.get("progress"):
                case [int(done), int(total)]:
                    on_progress(done, total)


@contextlib.contextmanager
def started(source: str, tag: str | None, max_size: int | None, work: str) -> Iterator[Unpacker]:
    """`source` is a path with no link in it. After the block, nothing writes to `work`."""
    with closing(mounts.open_path(source)) as fd:
        found = os.fstat(fd)
    request = {
        "identity": [found.st_dev, found.st_ino],
        "tag": tag,
        "max_size": max_size,
        "filter": system_call_filter().hex(),
    }
    libraries = new_python.library_path()
    with subprocess.Popen(
        command(source, work),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"LD_LIBRARY_PATH": libraries} if libraries else {},
        cwd="/",
    ) as process:
        try:
            (unpacker := Unpacker(process)).send(request)
            yield unpacker
        finally:
            process.kill()
            process.communicate()  # The pipe ends only when the unpacker itself has.
