"""The likely causes of a failure: what its output complains of, checked with the plan."""

import errno
import functools
import os
import re
import signal
import stat
from collections.abc import Iterator, Sequence

from jail.errors import JailError
from jail.features.explain.owner import complaints, network
from jail.features.explain.owner.files import Refusals
from jail.features.network.plan import ssh
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.policy import syscalls
from jail.protocol.client import Report
from jail.protocol.trace import TracedCall
from jail.reasons import Reason
from jail.result import Denial, Hint, HintKind

MOST = 3

_SANDBOX = Hint(
    "sandbox",
    "a nested sandbox",
    "a program tried to make namespaces or mounts, so what it meant to run in them did not run",
    "that cannot be granted; turn off the program's own sandbox, as the jail confines it already",
)
_PRIVILEGE = Hint(
    "privilege",
    "root",
    "nothing in a jail can gain privileges",
    "that cannot be granted; do this step outside the jail, or install as an ordinary user",
)
_NOT_ROOT = Hint(
    "privilege",
    "root",
    "the command is not root in its image",
    "let it appear as root with --root, and run it without sudo",
    ("--root",),
)
_ABI = Hint(
    "abi",
    "SIGSYS",
    "the filter ends a program that makes system calls of another architecture, such as 32-bit x86",
    "that cannot be granted; use a build for this machine's own architecture",
)
_SSH = Hint(
    "ssh",
    "ssh",
    "the jail has none of your keys, known hosts or aliases for hosts",
    "let it log in as you through your agent with --ssh-agent; the keys stay outside",
    ("--ssh-agent",),
)
_NEEDS_ROOT = re.compile(
    r"^(sudo|su|doas): (?!.*not found)|\b(sudo|doas): (command )?not found|are you root\?"
    r"|must be (run as )?root|superuser privilege"
)
_BECOMES_ROOT = re.compile(r"\b(sudo|su|doas): ")
_SSH_GOT_NOWHERE = re.compile(rb"ssh: (connect to host|Could not resolve)")
_SSH_FAILED = re.compile(r"Host key verification failed|Permission denied \(publickey")
_SSH_ALIAS = re.compile(r"ssh: Could not resolve hostname [\w-]+:")


def with_hints(
    report: Report,
    plan: Plan,
    cwd: str,
    search: str | None,
    output: bytes,
    unresolved: Sequence[str],
) -> Report:
    """Add the likely causes of a failure. `search` is the command's PATH."""
    denials = list(map(Denial._unpacked, report.denials))
    nested = any(map(_is_nesting, denials))  # An agent may well exit 0 after that.
    if not nested and (report.exit_code == 0 or report.status in ("denied", "not_found")):
        return report
    hints = Inference(plan, cwd, search, denials, unresolved).hints(
        report.exit_code, output, nested=nested
    )
    agent, notes = plan.facts.get(ssh.Agent), [*report.notes, *map(str, hints)]
    if agent and _SSH_GOT_NOWHERE.search(output[-8192:]):
        notes += agent.left_out
        report = report.replace(warnings=[*report.warnings, *agent.left_out])
    return report.replace(hints=tuple(hint._packed() for hint in hints), notes=notes)


def _is_nesting(denial: Denial) -> bool:
    """Where a command may start others, `clone` is refused only for asking for a namespace."""
    is_never = denial.kind == "syscall" and denial.reason == Reason.NEVER
    return is_never and denial.target in ("clone", *syscalls.NESTING)


class Inference:
    def __init__(
        self,
        plan: Plan,
        cwd: str,
        search: str | None,
        known: Sequence[Denial],
        unresolved: Sequence[str] = (),
    ) -> None:
        """`known` are reported already, so they are not guessed at."""
        self._plan, self._cwd, self._search, self._unresolved = plan, cwd, search, unresolved
        self._known = {denial.target for denial in known}
        self._proxy_refused = any(denial.kind == "network" for denial in known)

    @functools.cached_property
    def _refusals(self) -> Refusals:
        return Refusals(self._plan)

    def hints(self, exit_code: int, output: bytes, *, nested: bool) -> list[Hint]:
        found: dict[object, Hint] = {}
        for hint in self._candidates(exit_code, output, nested):
            if hint and hint.target not in self._known:
                found.setdefault(hint.fix or (hint.kind, hint.target), hint)
            if len(found) == MOST:
                break
        return list(found.values())

    def _candidates(self, exit_code: int, output: bytes, nested: bool) -> Iterator[Hint | None]:
        if nested:
            yield _SANDBOX
        if exit_code == 128 + signal.SIGSYS:
            yield _ABI
        if exit_code != 0:
            yield from map(self._of_line, complaints.last_lines(output))

    def _of_line(self, line: str) -> Hint | None:
        if _NEEDS_ROOT.search(line):
            return self._privilege(line)
        if _SSH_FAILED.search(line):
            return self._ssh()
        if _SSH_ALIAS.search(line) and (hint := self._ssh()):
            return hint
        if port := complaints.closed_port(line):
            return network.port(self._plan, port)
        if address := complaints.unreachable(line):
            return (
                None if self._proxy_refused else network.host(self._plan, address, self._unresolved)
            )
        if complaint := complaints.about_a_file(line):
            return next(filter(None, (self._file(complaint, n) for n in complaint.names)), None)
        return None

    def _privilege(self, line: str) -> Hint | None:
        if self._plan.other_root:
            return None if self._plan.profile.has_root else _NOT_ROOT
        host = Host()
        if host.uid == 0 and self._plan.spec.account is None:
            return _PRIVILEGE  # Outside, the command would have had root's rights.
        if program := _BECOMES_ROOT.search(line):
            found = (host.resolve(f"{entry}/{program[1]}") for entry in host.search_path())
            if any(each.is_program and each.mode & stat.S_ISUID for each in found):
                return _PRIVILEGE
        return None

    def _ssh(self) -> Hint | None:
        profile = self._plan.profile
        if profile.ssh_agent or not profile.has_network:  # Or ssh has reached no server outside.
            return None
        agent = ssh.find_agent(Draft(Host(), self._plan.workspace, None))
        if agent.socket is None:
            advice = f"{agent.problem}; {agent.fix}, with --ssh-agent"
            return Hint("ssh", "ssh", _SSH.cause, advice)
        return _SSH

    def _file(self, complaint: complaints.FileComplaint, name: str) -> Hint | None:
        path = self._plan.env["HOME"] + name[1:] if name.startswith("~/") else name
        path = os.path.join(self._cwd, path)
        may_be_a_program = complaint.errno == errno.EACCES or "/" not in name
        try:
            call = TracedCall(complaint.action, complaint.errno, path)
            kind: HintKind = self._refusals.access_for(call)
            denial = self._refusals.of(call)
            if denial is None and complaint.action == "read" and may_be_a_program:
                denial = self._refusals.program(path if "/" in name else name, self._search)
        except (OSError, JailError):  # The name is the command's, and the tree may be changing.
            return None
        if denial is None:
            return None
        if denial.kind == "exec":
            kind = "exec"
        elif denial.reason == Reason.HIDDEN:
            kind = "hidden"
        return Hint(kind, denial.target, denial.rule, denial.hint, denial.fix)
