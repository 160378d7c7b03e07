"""Calling one of jail's functions as an image's root, in a new interpreter."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from jail.errors import JailError
from jail.features.images.storage import rights
from jail.linux import coreutils
from jail.plan import new_python
from jail.text import printable


def _command(root: rights.Root, function: Callable[..., object], *arguments: object) -> list[str]:
    """`arguments` must suit JSON. The last line on stderr tells of a failure."""
    call = f"serve({function.__module__!r}, {function.__name__!r})"
    libraries = [f"LD_LIBRARY_PATH={path}"] if (path := new_python.library_path()) else []
    python = new_python.command(__name__, call)
    return root.command("env", *libraries, *python, json.dumps(arguments))


@contextlib.contextmanager
def started(
    root: rights.Root, function: Callable[..., object], *arguments: object
) -> Iterator["subprocess.Popen[bytes]"]:
    """With pipes to its stdin, and from its stdout and stderr together. It ends with the block."""
    with subprocess.Popen(
        _command(root, function, *arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=coreutils.ENVIRONMENT,
        cwd="/",
        pass_fds=[root.fd],
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def call(
    function: Callable[..., object], *arguments: object, using: rights.Tools | None = None
) -> None:
    with rights.as_root(using) as root:
        done = coreutils.run(*_command(root, function, *arguments), fds=[root.fd])
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise JailError(printable(last) or "the process for it died")


def serve(module: str, name: str) -> None:
    function: Any = getattr(__import__(module, fromlist=[name]), name)
    try:
        function(*json.loads(sys.argv[1]))
    except (JailError, OSError) as error:
        sys.exit(printable(str(error)))
