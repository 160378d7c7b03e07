"""The audit records of one open jail."""

import contextlib
import dataclasses
import functools
import os
import shlex
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from jail.errors import SetupError
from jail.features.audit.storage.recorder import MAX_TEXT, Recorder, redacted
from jail.owner.part import Finished, Variables
from jail.plan.plan import Plan
from jail.policy import executed
from jail.policy.options import Request
from jail.policy.profile import Profile

if TYPE_CHECKING:
    from jail.result import Denial

Listing = dict[str, tuple[int, int]]


@functools.lru_cache(maxsize=32)
def digest(profile: Profile) -> str:
    """Of everything that is granted. Variables count by name, so it gives no value away."""
    names = tuple((name, "") for name, _ in profile.env_set)
    grants = dataclasses.replace(profile, name="", sources=(), description="", env_set=names)
    return sha256(ascii(grants).encode()).hexdigest()[:16]


def recorder(request: Request, state_dir: str, jail_id: str | None) -> Recorder:
    hooks, profile = request.hooks, request.profile
    who = {"agent_id": hooks.agent_id, "task_id": hooks.task_id, "jail": jail_id}
    who |= {"profile": profile.name, "profile_digest": digest(profile)}
    return Recorder(state_dir, who, hooks.say, hooks.on_alert, hooks.on_record)


def _longest_first(variables: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """One value may hold another, and would no longer be found once that was replaced."""
    return tuple(sorted(variables, key=lambda variable: -len(variable[1])))


class Audit:
    """The owner's `Log`."""

    def __init__(self, request: Request, plan: Plan, jail_id: str) -> None:
        self._recorder = recorder(request, plan.host.state_dir, jail_id)
        profile, self._plan = plan.profile, plan
        # Verify's many probes are summed up in one record.
        self._silent = request.hooks.verifying or request.hooks.is_unused
        granted = (*profile.env_keep, *dict(profile.env_set))
        self._variables = _longest_first((n, plan.env[n]) for n in granted if n in plan.env)
        can_harm = profile.workspace_mode == "write" or profile.writable or profile.has_network
        can_harm = can_harm or any(mount.endswith(":rw") for mount in profile.mounts)
        self._risk = "medium" if can_harm else "low"
        self._listing = self._list() if profile.audit_files else None

    @property
    def who(self) -> Mapping[str, Any]:
        return self._recorder.who

    def relabel(self, asked: Request) -> None:
        self._recorder = recorder(asked, self._plan.host.state_dir, self.who["jail"])
        self._silent = asked.hooks.verifying

    def write_many(self, action: str, events: Iterable[tuple[str, str, str]], **more: Any) -> None:
        if not self._silent:
            self._recorder.write_many(action, events, **more)

    def write(self, action: str, risk: str, outcome: str, target: str, **more: Any) -> None:
        if self._silent:
            return
        for key in ("rule", "hint"):  # Reasons quote what was refused.
            if more.get(key):
                more[key] = redacted(more[key], self._variables)
        self._recorder.write(action, risk, outcome, redacted(target, self._variables), **more)

    def command(self, command_id: str, argv: Sequence[bytes], cwd: str, env: Variables) -> str:
        variables = _longest_first((*self._variables, *env)) if env else self._variables
        line = shlex.join(redacted(os.fsdecode(word), variables) for word in argv)
        if cwd != self._plan.spec.cwd:
            cwd = redacted(cwd, variables)
        self.write("command", self._risk, "started", line, id=command_id, cwd=cwd)
        return line

    def refused(self, denial: "Denial", command_id: str | None = None, alert: bool = False) -> None:
        risk = "high" if alert or denial.kind == "network" else "medium"
        outcome = "reached" if denial.kind == "limit" else "refused"
        with contextlib.suppress(SetupError):
            why = {"rule": denial.rule, "hint": denial.hint}
            self.write(denial.kind, risk, outcome, denial.target, id=command_id, **why)

    def cell(self, cell_id: str, code: str) -> None:
        """All of it, in as many records as it takes: one alone would leave its middle out."""
        for name, value in self._variables:  # First, or a cut might fall inside a secret.
            code = code.replace(value, redacted(value, [(name, value)]))
        for part, start in enumerate(range(0, len(code) or 1, MAX_TEXT), 1):
            piece = code[start : start + MAX_TEXT]
            self.write("cell", self._risk, "started", piece, id=cell_id, part=part)

    def result(self, finished: Finished) -> None:
        command_id, ending, env = finished.id, finished.ending, finished.env
        for denial in ending.denials:
            if denial.kind != "syscall":  # Those were recorded as they happened.
                self.refused(denial, command_id)
        details: dict[str, Any] = {"exit_code": ending.exit_code}
        details["duration"] = round(finished.duration, 6)
        if ending.cpu_time is not None:
            details["cpu_time"] = round(ending.cpu_time, 6)
        if ending.peak_memory is not None:
            details["peak_memory"] = ending.peak_memory
        if ending.aborted:
            details["aborted"] = True
        for name, stream in zip(("stdout", "stderr"), finished.output, strict=True):
            if stream and self._plan.profile.audit_output:
                variables = _longest_first((*self._variables, *env)) if env else self._variables
                details[name] = redacted(stream.decode(errors="replace"), variables)
        try:
            self.write(
                "result", "low", ending.status, finished.line[:200], id=command_id, **details
            )
            for path in finished.changed:
                self.write("change", "high", "changed", path, id=command_id, rule=executed.WARNING)
            if self._listing is not None:
                self.write_many("change", self._changes(self._listing), id=command_id)
        except SetupError as error:
            finished.warnings.append(str(error))

    def _list(self) -> Listing:
        listing = Listing()
        pending = [self._plan.workspace]
        if self._plan.profile.workspace_mode in ("stage", "scratch"):
            return listing
        while pending:
            with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
                for entry in entries:
                    found = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(found.st_mode):
                        listing[entry.path] = (found.st_mode, 0)
                        pending.append(entry.path)
                    else:
                        listing[entry.path] = (found.st_mode, found.st_ctime_ns)
        return listing

    def _changes(self, before: Listing) -> Iterator[tuple[str, str, str]]:
        self._listing = after = self._list()
        for path in sorted(before.keys() | after.keys()):
            if path not in after:
                yield "medium", "deleted", path
            elif path not in before:
                yield "medium", "added", path
            elif before[path] != after[path]:
                yield "medium", "changed", path
