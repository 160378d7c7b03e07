"""Getting a source into one file or layout, with programs of the host's that jail trusts."""

import contextlib
import os
import re
import stat
import subprocess
from collections.abc import Callable, Iterator
from typing import IO

from jail.errors import JailError, SetupError
from jail.features.images.storage import config, sizes
from jail.linux import mounts
from jail.linux.descriptors import closing, readable
from jail.plan import programs

Progress = Callable[[int], object]  # Is told the bytes so far.

LOOPBACK = re.compile(r"docker://(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?/")
_POLL = 0.1
_MAX_ERROR = 1000


@contextlib.contextmanager
def _running(name: str, words: list[str], work: str, *fds: int) -> Iterator[IO[bytes]]:
    """Yields the program's output. Raises if it fails; ends it if the block does."""
    program = programs.host_program(name)
    if program is None:
        raise SetupError(
            f"this source needs {name}, and none that jail trusts is on PATH; "
            f"install it: `sudo apt-get install {name}`, or your distribution's equivalent"
        )
    # skopeo needs the user's proxy and logins, and looks for credential helpers on PATH.
    env = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("LD_", "TAR_", "POSIXLY_"))
    }
    env |= {"PATH": ":".join(programs.trusted_path(programs.outside_a_plan())), "TMPDIR": work}
    with (
        open(f"{work}/errors", "w+b") as errors,
        subprocess.Popen(
            [program, *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=env,
            cwd=work,
            pass_fds=fds,
        ) as process,
    ):
        assert process.stdout
        try:
            yield process.stdout
            process.wait()
        finally:
            process.kill()
        if process.returncode != 0:
            errors.seek(max(errors.seek(0, os.SEEK_END) - _MAX_ERROR, 0))
            said = errors.read().decode(errors="replace").strip().split("level=fatal msg=")[-1]
            raise JailError(f"{name} failed: {'; '.join(said.splitlines())}")


def save(stream: IO[bytes], path: str, limit: int, progress: Progress) -> None:
    with open(path, "xb") as file:
        while data := stream.read(sizes.CHUNK):
            sizes.check(file.tell() + len(data), limit)
            file.write(data)
            progress(file.tell())


def pack(directory: str, work: str, limit: int, progress: Progress) -> str:
    """Make a tarball of a directory. An unchanged directory gives the same bytes."""
    words = ["--create", "--file=-", "--format=gnu", "--sort=name", "--sparse", "--owner=0"]
    words += ["--group=0", "--numeric-owner", "--one-file-system"]
    # A running jail may put a link on the way at any moment.
    with closing(mounts.open_path(directory)) as fd:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            raise JailError("it was replaced while jail opened it")
        with _running("tar", [*words, f"--directory=/proc/self/fd/{fd}", "."], work, fd) as output:
            save(output, f"{work}/source.tar", limit, progress)
    return f"{work}/source.tar"


def remote_config(reference: str, work: str) -> config.Config:
    """All that must be fetched to know whether the image is already stored."""
    plain = ["--tls-verify=false"] if LOOPBACK.match(reference) else []
    with _running("skopeo", ["inspect", "--config", *plain, reference], work) as output:
        data = output.read(config.MAX_JSON + 1)
        if len(data) > config.MAX_JSON:
            raise JailError(f"its configuration is larger than {config.MAX_JSON >> 20}M")
    return config.parse(config.loads(data, "its configuration"))


def download(reference: str, work: str, limit: int, progress: Progress) -> str:
    """Fetch an image into an OCI layout."""
    plain = ["--src-tls-verify=false"] if LOOPBACK.match(reference) else []
    words = ["copy", "--remove-signatures", "--retry-times=2", *plain, reference, "oci:layout:it"]
    # Not --quiet: if we are killed, skopeo dies of its next line.
    with _running("skopeo", words, work) as output:
        while not readable(output.fileno(), _POLL) or os.read(output.fileno(), sizes.CHUNK):
            size = _size_below(work)
            sizes.check(size, limit)
            progress(size)
    return f"{work}/layout"


def _size_below(top: str) -> int:
    total = 0
    for directory, _, names in os.walk(top):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # skopeo renames each finished blob.
                total += os.lstat(f"{directory}/{name}").st_size
    return total
