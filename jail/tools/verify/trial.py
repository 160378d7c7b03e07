"""Running one probe, in a jail or as a control, and reading what became of it."""

import contextlib
import errno
import functools
import marshal
import os
import re
import signal
import subprocess
from types import CodeType
from typing import Any, NamedTuple

from jail.client import exchange
from jail.client.link import Link
from jail.errors import SetupError
from jail.linux.descriptors import readable
from jail.linux.proc import Ids
from jail.plan import new_python
from jail.protocol.client import Run
from jail.result import Result
from jail.tools.verify import probes

Probe = tuple[Any, ...]  # A name in `probes`, then its arguments.
CANARY_VARIABLE = "JAIL_VERIFY_CANARY"
_HOST_REFUSALS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EAFNOSUPPORT, errno.EROFS)


class Outcome(NamedTuple):
    worked: bool | None  # None: it gave no answer.
    detail: str
    refused: bool = False  # By permission or a filter, rather than for some other reason.


def outcome(worked: bool, otherwise: str = "it did not work") -> Outcome:
    return Outcome(worked, "it worked" if worked else otherwise)


def _from_output(output: bytes, exit_code: int) -> Outcome:
    if exit_code == 128 + signal.SIGSYS:
        return Outcome(False, "killed by a syscall filter", True)
    verdicts = re.findall(rb"\nprobe: (worked|failed \d+)\n", output)
    if not verdicts:
        return Outcome(None, f"the probe ended with status {exit_code}")
    if verdicts[-1] == b"worked":
        return outcome(True) if exit_code == 0 else Outcome(False, "it could not run", True)
    code = int(verdicts[-1].split()[1])
    return Outcome(False, os.strerror(code) if code else "it did not work", code in _HOST_REFUSALS)


@functools.cache
def _code() -> CodeType:
    with open(probes.__file__) as source:
        return compile(source.read() + "as_command(ENVIRONMENT, ARGUMENT)", "probes", "exec")


def call(probe: Probe, timeout: float = 60) -> Run:
    """The probe as a command. It is sent as code, since the jail may have no Python in it."""
    return Run([b"(verify)", probe[0].encode()], timeout=timeout, code=(_code(), probe))


def from_result(result: Result[bytes]) -> Outcome:
    found = _from_output(result.stdout, result.exit_code)
    for limit in (denial for denial in result.denials if denial.kind == "limit"):
        found = found._replace(detail=f"{limit.target}: {limit.rule}")
    return found


def in_jail(jail: Link, probe: Probe) -> Outcome:
    return from_result(exchange.run(jail, call(probe)))


class Control(contextlib.ExitStack):
    """A plain process of the same user, which forks once for each probe."""

    def __init__(self, account: Ids | None, token: str) -> None:
        super().__init__()
        self._process = subprocess.Popen(
            [*new_python.command("jail.tools.verify.control", "serve()"), token],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={CANARY_VARIABLE: token, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
            cwd="/",
            start_new_session=True,
        )
        self.enter_context(self._process)
        self.callback(self._process.kill)
        self.pid = self._process.pid  # It doubles as the canary process that probes aim at.
        self._ask(account)

    def _ask(self, message: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError, EOFError):
            self._process.stdin.write(marshal.dumps(message))
            self._process.stdin.flush()
            if readable(self._process.stdout.fileno(), 120):
                return marshal.load(self._process.stdout)
        raise SetupError("the process that runs verify's controls has stopped answering")

    def run(self, probe: Probe) -> Outcome:
        output, exit_code, _ = self._ask(probe)
        return _from_output(output, exit_code)

    def leaves_a_process(self, probe: Probe) -> bool:
        return bool(self._ask(probe)[2])
