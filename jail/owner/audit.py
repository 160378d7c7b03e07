"""The audit records of one open jail."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import shlex
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jail.audit.recorder import MAX_TEXT, Recorder, redacted
from jail.errors import SetupError
from jail.plan.plan import Plan
from jail.policy import executed
from jail.policy.options import Request
from jail.policy.profile import Profile
from jail.result import Denial, Result

OUTPUT_KEPT = 4 * MAX_TEXT  # More than a record holds, so that redaction comes before the last cut.
Listing = dict[str, tuple[int, int]]


@functools.lru_cache(maxsize=32)
def digest(profile: Profile) -> str:
    """Of everything that is granted. Variables count by name, so it gives no value away."""
    names = tuple((name, "") for name, _ in profile.env_set)
    grants = dataclasses.replace(profile, name="", sources=(), description="", env_set=names)
    return hashlib.sha256(ascii(grants).encode()).hexdigest()[:16]


def recorder(request: Request, state_dir: str, jail_id: str | None) -> Recorder:
    hooks, profile = request.hooks, request.profile
    who = {"agent_id": hooks.agent_id, "task_id": hooks.task_id, "jail": jail_id}
    who |= {"profile": profile.name, "profile_digest": digest(profile)}
    return Recorder(state_dir, who, hooks.say, hooks.on_alert)


def _longest_first(variables: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """One value may hold another, and would no longer be found once that was replaced."""
    return tuple(sorted(variables, key=lambda variable: -len(variable[1])))


class Trail:
    def __init__(self, request: Request, plan: Plan, jail_id: str) -> None:
        self.recorder = recorder(request, plan.host.state_dir, jail_id)
        profile, self._plan = plan.profile, plan
        self._silent = request.hooks.verifying  # Its many probes are summed up in one record.
        granted = (*profile.env_keep, *dict(profile.env_set))
        self._variables = _longest_first((n, plan.env[n]) for n in granted if n in plan.env)
        can_harm = profile.workspace_mode == "write" or profile.write or profile.has_network
        self._risk = "medium" if can_harm else "low"
        self._listing = self._list() if profile.audit_files else None

    def write(self, action: str, risk: str, outcome: str, target: str, **more: Any) -> None:
        if not self._silent:
            if "rule" in more:  # Reasons quote what was refused.
                for key in ("rule", "hint"):
                    if more.get(key):
                        more[key] = redacted(more[key], self._variables)
            self.recorder.write(action, risk, outcome, redacted(target, self._variables), **more)

    def starting(
        self, command_id: str, argv: Sequence[bytes], cwd: str, env: Sequence[tuple[str, str]]
    ) -> str:
        """Returns the command as it was recorded."""
        variables = _longest_first((*self._variables, *env)) if env else self._variables
        line = shlex.join(redacted(os.fsdecode(word), variables) for word in argv)
        if cwd != self._plan.spec.cwd:
            cwd = redacted(cwd, variables)
        self.write("command", self._risk, "started", line, id=command_id, cwd=cwd)
        return line

    def refused(
        self, denial: Denial, command_id: str | None = None, *, grave: bool = False
    ) -> None:
        """The refusal has happened, so a log that cannot be written changes nothing."""
        risk = "high" if grave or denial.kind == "network" else "medium"
        outcome = "reached" if denial.kind == "limit" else "refused"
        with contextlib.suppress(SetupError):
            why = {"rule": denial.rule, "hint": denial.hint}
            self.write(denial.kind, risk, outcome, denial.target, id=command_id, **why)

    def ended(
        self,
        result: Result[Any],
        line: str,
        output: Sequence[str | bytes],
        env: Sequence[tuple[str, str]],
        tripped: list[str],
    ) -> None:
        for denial in result.denials:
            # The other kinds, and the proxy's cap, were recorded as they happened.
            if denial.kind == "exec" or (denial.kind == "limit" and denial.target != "connections"):
                self.refused(denial, result.id)
        details: dict[str, Any] = {
            "exit_code": result.exit_code,
            "duration": round(result.duration, 6),
        }
        for name, stream in zip(("stdout", "stderr"), output, strict=False):
            if stream and self._plan.profile.audit_output:
                variables = _longest_first((*self._variables, *env)) if env else self._variables
                details[name] = redacted(_ends(stream), variables)
        try:
            self.write("result", "low", result.status, line[:200], id=result.id, **details)
            for path in tripped:
                self.write("change", "high", "changed", path, id=result.id, rule=executed.WARNING)
            if self._listing is not None and not self._silent:
                self.recorder.write_many("change", self._changes(self._listing), id=result.id)
        except SetupError as error:
            result.warnings.append(str(error))

    def _list(self) -> Listing:
        listing, pending = (
            Listing(),
            [self._plan.workspace] * (self._plan.profile.workspace_mode != "stage"),
        )
        while pending:
            with contextlib.suppress(OSError), os.scandir(pending.pop()) as entries:
                for entry in entries:
                    found = entry.stat(follow_symlinks=False)
                    is_directory = stat.S_ISDIR(found.st_mode)
                    listing[entry.path] = (found.st_mode, 0 if is_directory else found.st_ctime_ns)
                    pending += [entry.path] * is_directory
        return listing

    def _changes(self, before: Mapping[str, tuple[int, int]]) -> Iterator[tuple[str, str, str]]:
        self._listing = after = self._list()
        for path in sorted(before.keys() | after.keys()):
            if before.get(path) != after.get(path):
                yield (
                    "medium",
                    "deleted" if path not in after else "changed" if path in before else "added",
                    path,
                )


def _ends(stream: str | bytes) -> str:
    half = OUTPUT_KEPT // 2
    parts = [stream] if len(stream) <= OUTPUT_KEPT else [stream[:half], stream[-half:]]
    return "".join(p.decode(errors="replace") if isinstance(p, bytes) else p for p in parts)
