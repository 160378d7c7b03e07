"""Starting the unpacker in a jail of its own, and hearing from it.

No profile can grant a directory in jail's state, so this jail is built here. It has new
namespaces and no network. It sees the system's programs, Python and the source read-only, and can
write a temporary directory and the image's root. It is root of its user namespace, so that it can
give files their owners. Once loaded, it has only capabilities and calls that act on files.
"""

import collections
import contextlib
import functools
import json
import os
import signal
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from typing import Any

from jail import version
from jail.errors import JailError, SetupError
from jail.features.images.storage import config, rights
from jail.linux import coreutils, mounts
from jail.linux.descriptors import closing
from jail.plan import new_python, system

ROOT = "/work/root"
_CALLS = """
read pread64 write lseek close open openat openat2 fcntl ioctl dup getdents64 stat lstat fstat
newfstatat statx mkdir mkdirat unlink unlinkat rmdir symlinkat linkat chmod fchmodat ftruncate
chdir fchdir lchown fchownat llistxattr lsetxattr lremovexattr
utimensat mmap munmap mremap mprotect madvise brk futex getrandom getpid clock_gettime
rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack exit exit_group
"""
_LIBRARIES = ("zstandard", "prctl", "_prctl")
_MAX_LINE = 8 * config.MAX_JSON
_OTHER_LINES_KEPT = 10
_START = """
import sys
sys.path.append("/code")
from jail.features.images.unpacker_confined import unpacker
unpacker.main()
"""


def _python() -> str:
    """Outside a virtual environment, whose other packages it does not need."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _libraries() -> Iterator[str]:
    roots = new_python.import_roots(_LIBRARIES)[1:]
    for name in _LIBRARIES:
        if not ((spec := PathFinder.find_spec(name, roots)) and spec.origin):
            raise SetupError(f"importing an image needs the Python module {name}")
        yield spec.origin.removesuffix("/__init__.py")


def flags(source: str, root: str, temporary: str) -> list[str]:
    """For bubblewrap."""
    words = [f"--unshare-{name}" for name in ("pid", "net", "ipc", "uts")]
    words += ["--proc", "/proc", "--remount-ro", "/proc"]
    prefixes = dict.fromkeys([os.path.realpath(sys.base_prefix), sys.base_prefix])
    visible = [*system.DIRECTORIES, "/etc/ld.so.cache", *new_python.library_path().split(":")]
    visible += (f"{prefix}/{name}" for prefix in prefixes for name in ("lib", "lib64"))
    for path in dict.fromkeys(filter(None, [*visible, _python()])):
        if not path.startswith("/usr/"):
            words += ["--ro-bind-try", path, path]
    words += ["--ro-bind", os.path.dirname(version.__file__), "/code/jail"]
    for path in _libraries():
        words += ["--ro-bind", path, f"/code/{os.path.basename(path)}"]
    words += ["--ro-bind", source, "/source", "--bind", temporary, "/work/temporary"]
    return [*words, "--bind", root, ROOT, "--remount-ro", "/", "--chdir", "/"]


def command(holder: int, code: str = _START) -> list[str]:
    """It joins from outside, as AppArmor may deny capabilities to bubblewrap's own child."""
    kinds = (f"--{name}" for name in ("user", "mount", "pid", "net", "ipc", "uts"))
    words = ["nsenter", f"--target={holder}", *kinds, "--preserve-credentials", "--"]
    return [*words, _python(), "-I", "-S", "-B", "-X", "utf8", "-c", code]


@functools.cache
def system_call_filter() -> bytes:
    from jail.linux import bpf

    rules: list[bpf.Rule] = [(name, "allow", ()) for name in _CALLS.split()]
    return bpf.compile_filter([*rules, ("mknodat", "allow", ((2, 0o170000, stat.S_IFIFO),))])


def _why_it_ended(last_lines: list[str]) -> JailError:
    if not last_lines:
        return JailError("the unpacker was killed, perhaps for lack of memory")
    return JailError(f"the unpacker failed: {last_lines[-1]!r}")


class Unpacker:
    """Everything that it says is hostile, in case the source has taken it over."""

    def __init__(self, process: "subprocess.Popen[bytes]", holder: int) -> None:
        self.holder = holder  # The pid of a process in its namespaces.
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

    def unpack(self, numbers: range, on_progress: Callable[[int, int], object]) -> bool:
        """Apply these layers of the source to ROOT. True if they name a user other than root."""
        self.send([numbers.start, numbers.stop])
        while "done" not in (message := self._receive()):
            match message.get("progress"):
                case [int(done), int(total)]:
                    on_progress(done, total)
        return bool(message["done"])


@contextlib.contextmanager
def started(
    tools: rights.Tools,
    source: str,
    tag: str | None,
    max_size: int | None,
    root: str,
    temporary: str,
) -> Iterator[Unpacker]:
    """`source` is a path with no link in it. After the block, the unpacker writes nothing."""
    with closing(mounts.open_path(source)) as fd:
        found = os.fstat(fd)
    request = {
        "identity": [found.st_dev, found.st_ino],
        "tag": tag,
        "max_size": max_size,
        "highest_id": tools.id_maps.ids if tools.id_maps else 0,
        "filter": system_call_filter().hex(),
    }
    libraries = new_python.library_path()
    with contextlib.ExitStack() as jail:
        holder = jail.enter_context(rights.holder(tools, flags(source, root, temporary)))
        with subprocess.Popen(
            command(holder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=coreutils.ENVIRONMENT | ({"LD_LIBRARY_PATH": libraries} if libraries else {}),
            cwd="/",
            process_group=0,
        ) as process:
            try:
                (unpacker := Unpacker(process, holder)).send(request)
                yield unpacker
            finally:
                jail.close()  # The end of its pid namespace kills the unpacker.
                process.send_signal(signal.SIGCONT)  # nsenter stops when its child does.
                process.communicate()  # The pipe ends only when the unpacker itself has.
