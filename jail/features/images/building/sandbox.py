"""One run of buildah or skopeo, which `entering` confines.

An ordinary jail, on an empty image, gives it users, a network and audit records. It joins that
jail's namespaces, so that nothing of it outlives the jail, and the jail ends with each run.
"""

import codecs
import collections
import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jail.errors import JailError, SetupError
from jail.features.images.building import limits
from jail.features.network.owner.part import Network
from jail.features.network.plan import egress
from jail.linux.descriptors import readable
from jail.owner.outcome import Ending
from jail.owner.owner import Owner
from jail.owner.part import Finished
from jail.owner.reporter import new_id
from jail.plan import new_python, system
from jail.policy.options import Request
from jail.text import printable

_NOT_CONFINED = "jail: cannot confine the build: "
_LONGEST_LINE, LINES_KEPT = 8192, 12
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
_FILES = {
    "/etc/passwd": "root:x:0:0:root:/tmp:/bin/sh\n",
    "/etc/group": "root:x:0:\n",
    "/etc/hosts": system.HOSTS,
    "/etc/resolv.conf": system.RESOLVER,
    "/etc/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
    "/etc/containers/registries.conf": "",
}
_VARIABLES = {
    "PATH": ":".join(system.DEFAULT_PATH),
    "HOME": "/tmp",
    "TMPDIR": "/tmp",
    "XDG_RUNTIME_DIR": "/run",
    "SSL_CERT_FILE": _AUTHORITIES,
    # As `buildah unshare` says it: this root is an ordinary user's, and has its namespace.
    "_CONTAINERS_USERNS_CONFIGURED": "done",
    "_CONTAINERS_ROOTLESS_UID": "1000",
}


class BuildError(JailError):
    def __str__(self) -> str:
        """It has several lines. So escape hostile text before it goes in."""
        return printable(str(self.args[0]), keep="\n")


class Ran(NamedTuple):
    exit_code: int
    last_lines: list[str]  # Printable.
    notes: list[str]  # What the jail refused, and its warnings.

    @property
    def last_line(self) -> str:
        return self.last_lines[-1] if self.last_lines else f"exit status {self.exit_code}"


class Sandbox(NamedTuple):
    request: Request  # For the jail.
    ids: int
    limits: limits.Limits
    on_line: Callable[[str], object]  # Is given printable text.

    def run(
        self,
        argv: Sequence[str],
        *,
        writable: Mapping[str, str],
        read_only: Mapping[str, str] | None = None,
        context: str | None = None,
        files: Mapping[str, str] | None = None,
        variables: Sequence[tuple[str, str]] = (),
    ) -> Ran:
        """Raises JailError at a limit. On return no process of the run is left.

        `variables` are those in `argv`, which the audit log masks as it does a command's.
        """
        last_lines = collections.deque[str](maxlen=LINES_KEPT)
        with Owner(self.request) as jail:
            network, profile = egress.of(jail.plan), self.limits.profile
            orders: list[object] = [jail.launcher.fileno(), jail.launcher.pid, self.ids]
            orders += [profile.processes, profile.disk, context, read_only or {}, writable]
            orders += [{**_FILES, _AUTHORITIES: network.bundle, **(files or {})}]
            orders += [argv, _VARIABLES | _proxy_variables(jail)]
            marks, began, run_id = jail.reporter.marks(), time.monotonic(), new_id()
            words = list(map(os.fsencode, argv))
            recorded = jail.log.command(run_id, words, jail.plan.spec.cwd, variables)
            finished = Finished(run_id, recorded, Ending("signaled", 137), 0)
            try:
                with self.limits.watching(jail.launcher), _entered(jail, orders) as process:
                    for line in _lines(process):
                        last_lines.append(printable(line, keep="\t"))
                        self.on_line(last_lines[-1])
                finished.ending = Ending("exited", process.returncode)
            finally:
                finished.duration = time.monotonic() - began
                jail.reporter.review(finished, marks)
                jail.log.result(finished)
        if process.returncode and last_lines and last_lines[0].startswith(_NOT_CONFINED):
            raise SetupError(last_lines[0].removeprefix("jail: "))
        notes = [*map(str, finished.refused), *finished.warnings]
        return Ran(process.returncode, list(last_lines), list(map(printable, notes)))


def _proxy_variables(jail: Owner) -> dict[str, str]:
    """Only where there is no gateway, since a step may copy them into a file of the image."""
    port = egress.of(jail.plan).proxy_port
    if not port or any(isinstance(part, Network) and part.divert() for part in jail.parts):
        return {}
    variables = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{port}")
    variables["no_proxy"] = f"localhost,127.0.0.1,::1,{system.HOSTNAME}"
    return variables | {name.upper(): value for name, value in variables.items()}


@contextlib.contextmanager
def _entered(jail: Owner, orders: object) -> Iterator["subprocess.Popen[bytes]"]:
    """`orders` are the fields of `entering.Orders`."""
    libraries = new_python.library_path()
    with subprocess.Popen(
        new_python.command(f"{__package__}.entering", "main()"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PATH": _VARIABLES["PATH"]} | ({"LD_LIBRARY_PATH": libraries} if libraries else {}),
        cwd="/",
        pass_fds=[jail.launcher.fileno()],
        start_new_session=True,
    ) as process:
        assert process.stdin
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps(orders).encode())
            yield process
        finally:
            jail.launcher.kill()  # The process ends with its child, which is in the jail.


def _lines(process: "subprocess.Popen[bytes]") -> Iterator[str]:
    """Its output, until it ends."""
    assert process.stdout
    decoder, pending = codecs.getincrementaldecoder("utf-8")("backslashreplace"), ""
    fd = process.stdout.fileno()
    while True:
        has_ended = process.poll() is not None  # What it left running may keep the pipe open.
        if readable(fd, 0 if has_ended else limits.INTERVAL):
            if not (data := os.read(fd, _LONGEST_LINE)):
                break
            *whole, pending = (pending + decoder.decode(data)).split("\n")
            if len(pending) >= _LONGEST_LINE:
                whole, pending = [*whole, pending], ""
            # A progress bar draws over itself, and only its last state counts.
            yield from (line.rstrip("\r").rpartition("\r")[2] for line in whole)
        elif has_ended:
            break
    yield from filter(None, [pending])
    process.wait()
