"""Getting a source into one file or layout, with programs of the host's that jail trusts."""

import contextlib
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator
from typing import IO, Any

from jail.errors import JailError, SetupError
from jail.features.images.storage import config, rights, sizes
from jail.linux import coreutils, mounts
from jail.linux.descriptors import closing, readable
from jail.plan import programs

Progress = Callable[[int], object]  # Is told the bytes so far.

LOOPBACK = re.compile(r"docker://(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?/")
_TAG_BEFORE_DIGEST = re.compile(r":\w[\w.-]*(?=@\w+:[0-9a-f]+$)")
_ZEROS = bytes(sizes.CHUNK)
_POLL = 0.1
_MAX_ERROR = 1000


@contextlib.contextmanager
def _running(
    name: str, words: list[str], work: str, *fds: int, root: rights.Root | None = None
) -> Iterator[IO[bytes]]:
    """Yields the program's output. Raises if it fails; ends it if the block does."""
    program = programs.host_program(name)
    if program is None:
        raise SetupError(
            f"this source needs {name}, and none that jail trusts is on PATH; "
            f"install it: `sudo apt-get install {name}`, or your distribution's equivalent"
        )
    command = [program, *words]
    if root:
        command, fds = root.command(*command), (*fds, root.fd)
        command[0] = shutil.which(command[0], path=coreutils.ENVIRONMENT["PATH"]) or command[0]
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
            command,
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
            if data == _ZEROS:
                file.seek(len(data), os.SEEK_CUR)
            else:
                file.write(data)
            progress(file.tell())
        file.truncate()


def _foreign_ids_to_root(work: str) -> list[str]:
    """tar's options for that. A user namespace shows all the ids that it lacks as one."""
    words = []
    for option, kind in (("owner", "uid"), ("group", "gid")):
        with (
            open(f"/proc/sys/kernel/overflow{kind}") as shown,
            open(f"{work}/{kind}s", "w") as file,
        ):
            file.write(f"+{int(shown.read())} +0\n")
        words.append(f"--{option}-map={work}/{kind}s")
    return words


def pack(directory: str, work: str, limit: int, progress: Progress, tools: rights.Tools) -> str:
    """Make a tarball of a directory. An unchanged directory gives the same bytes.

    tar runs as an image's root, who can read the user's files whatever their modes, and sees them
    as root's. The host's root needs no such help.
    """
    words = ["--create", "--file=-", "--format=posix", "--sort=name", "--numeric-owner"]
    words += ["--one-file-system", "--xattrs", "--xattrs-include=*"]
    words += ["--pax-option=exthdr.name=header,exthdr.mtime=0,delete=atime,delete=ctime"]
    # A running jail may put a link on the way at any moment.
    with closing(mounts.open_path(directory)) as fd, contextlib.ExitStack() as stack:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            raise JailError("it was replaced while jail opened it")
        root = stack.enter_context(rights.as_root(tools)) if os.getuid() else None
        words += _foreign_ids_to_root(work) if root else []
        words += [f"--directory=/proc/self/fd/{fd}", "."]
        with _running("tar", words, work, fd, root=root) as output:
            save(output, f"{work}/source.tar", limit, progress)
    return f"{work}/source.tar"


def for_skopeo(reference: str) -> str:
    """In NAME:TAG@DIGEST the digest alone counts, and skopeo refuses to be given both."""
    return _TAG_BEFORE_DIGEST.sub("", reference)


def _inspect(reference: str, work: str, what: str, *options: str) -> Any:
    plain = ["--tls-verify=false"] if LOOPBACK.match(reference) else []
    with _running("skopeo", ["inspect", *options, *plain, reference], work) as output:
        data = output.read(config.MAX_JSON + 1)
        if len(data) > config.MAX_JSON:
            raise JailError(f"{what} is larger than {config.MAX_JSON >> 20}M")
    return config.loads(data, what)


def remote_config(reference: str, work: str) -> config.Config:
    """All that must be fetched to know which of the image's layers are stored."""
    return config.parse(_inspect(reference, work, "its configuration", "--config", "--raw"))


def spare(reference: str, work: str, stored: int, total: int) -> None:
    """Keep `download` from fetching the first `stored` of the image's `total` layers.

    skopeo fetches no blob for which the layout has a file, and the unpacker will not read these.
    """
    try:
        listed = _inspect(reference, work, "its manifest", "--no-tags")["Layers"]
        digests = list(map(config.checked_digest, listed))
    except (JailError, KeyError, TypeError):  # An old skopeo lacks the option, and fetches all.
        return
    if len(digests) == total:
        os.makedirs(blobs := f"{work}/layout/blobs/sha256")
        for digest in set(digests[:stored]) - set(digests[stored:]):
            os.mknod(f"{blobs}/{digest.removeprefix('sha256:')}")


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
