"""From what a confined command tried to the smallest grants that would have let it."""

import errno
import os
from collections.abc import Iterable
from typing import Any

from jail.plan import elf, grants, programs, verdicts
from jail.plan.draft import Draft
from jail.plan.host import Host, Resolved
from jail.plan.plan import Plan
from jail.plan.remedy import Remedies
from jail.plan.rules import Access, Rank, decide, within
from jail.policy import syscalls
from jail.policy.hosts import Destination, address_of, classify
from jail.protocol.trace import TracedCall
from jail.reasons import Reason
from jail.result import Denial

# The jail has its own, and programs do without the host's.
_NEVER = ("/proc", "/sys", "/dev")
_MOST = 500


class Suggestions:
    """`keys` are profile keys to add. `notes` are what was refused and is not suggested."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lists: dict[str, dict[str, None]] = {}
        self._values: dict[str, Any] = {}
        self.notes: dict[str, None] = {}
        self._remedies = Remedies(plan)

    def _add(self, key: str, entry: str) -> None:
        entries = self._lists.setdefault(key, {})
        if len(entries) >= _MOST:
            self._note(f"more than {_MOST} entries for {key}")
        elif any("\ud800" <= c <= "\udfff" for c in entry):
            self._note(f"{entry} is not UTF-8, so a profile cannot name it")
        else:
            entries[entry] = None

    def _note(self, text: str) -> None:
        if len(self.notes) < _MOST:
            self.notes[text] = None

    def learn(self, calls: Iterable[TracedCall], denials: Iterable[Denial]) -> None:
        for call in dict.fromkeys(calls):
            if not any(within(call.path, tree) for tree in _NEVER):
                self._path(call)
        for denial in denials:
            self._denial(denial)

    def _path(self, attempt: TracedCall) -> None:
        # A new Host each time, as one remembers and counts every question.
        plan, draft = self._plan, Draft(Host(), self._plan.workspace, None)
        inside = verdicts.locate(plan, attempt.path)[0]
        rule = decide(plan.rules, inside)
        changes = attempt.action in ("write", "make", "remove")
        is_missing = attempt.errno in (errno.ENOENT, errno.EROFS)
        if rule and rule.access == Access.PRIVATE and not is_missing:
            return
        inside = self._remedies.on_host(inside)
        found = draft.host.resolve(inside)
        secret = self._remedies.secret_location(found.path, inside)
        if secret and not verdicts.file_access(plan, "read", found.path).allowed:
            if os.path.lexists(secret):  # Programs look in many that this host does not have.
                self._note(f"{secret} is a secret location")
        elif attempt.action == "exec":
            self._program(draft, inside, found)
        elif not changes:
            if found.mode and (is_missing or (rule and not rule.visible)):
                self._file(draft, Access.READ, found)
        elif attempt.action == "write" and found.mode:
            self._file(draft, Access.WRITE, found)
        elif attempt.action != "make" or not found.mode:
            directory = draft.host.resolve(os.path.dirname(found.path))
            if directory.is_dir:
                self._file(draft, Access.WRITE, directory)

    def _obstacle(self, draft: Draft, access: Access, found: Resolved) -> str | None:
        rule = decide(self._plan.rules, verdicts.locate(self._plan, found.path)[0])
        protected = rule and access == Access.WRITE and rule.rank == Rank.SAFEGUARD
        if rule and (protected or not rule.visible):
            return rule.why
        if access == Access.WRITE and rule and rule.rank == Rank.SYSTEM and rule.from_host:
            return rule.why
        return grants.exposure(draft, found, draft.host.account(None), access)

    def _file(self, draft: Draft, access: Access, found: Resolved) -> None:
        if verdicts.file_access(self._plan, access, found.path).allowed and found.path != "/tmp":
            return
        if obstacle := self._obstacle(draft, access, found):
            self._note(f"{access} {found.path}: {obstacle}")
        elif found.path == self._plan.workspace:
            self._values["workspace.mode"] = access.value
        elif found.path != "/tmp":
            self._add(f"files.{access}", found.path)

    def _program(self, draft: Draft, path: str, found: Resolved, *, nested: bool = False) -> None:
        if not found.is_program or verdicts.execution(self._plan, path).allowed:
            return
        name = os.path.basename(path)
        on_path = programs.which(draft, name, programs.trusted_path(draft))
        if self._plan.profile.allow_exec is None:
            self._file(draft, Access.READ, found)
        elif obstacle := self._obstacle(draft, Access.READ, found):
            self._note(f"exec {found.path}: {obstacle}")
        else:
            by_name = any(other.path == found.path for _, other in on_path)
            self._add("exec.allow", name if by_name else self._spelled(found.path, "./"))
            interpreter = elf.needs(draft.host, found.path).interpreter
            if interpreter and interpreter.startswith("/") and not nested:
                self._program(draft, interpreter, draft.host.resolve(interpreter), nested=True)

    def _denial(self, denial: Denial) -> None:
        if denial.kind == "exec":
            path = os.path.join(self._plan.spec.cwd, denial.target)
            self._path(TracedCall("exec", errno.ENOENT, path))
        elif denial.kind == "network" and denial.reason == Reason.NOT_GRANTED:
            address = address_of(Destination.parse(denial.target, 443).host)
            if address and (kind := classify(address)) in ("metadata", "link-local"):
                self._note(f"{denial.target} is a {kind} address")
            else:
                self._add("network.allow", denial.target)
        elif denial.kind == "syscall" and denial.reason == Reason.NO_SPAWN:
            self._values["exec.spawn"] = True
        elif denial.kind == "syscall" and denial.reason == Reason.NOT_GRANTED:
            self._add("syscalls.allow", syscalls.grantable(denial.target))
        else:
            self._note(str(denial))

    def _spelled(self, path: str, here: str = "") -> str:
        if within(path, self._plan.workspace):
            relative = os.path.relpath(path, self._plan.workspace)
            return ("./" if relative.startswith("~") else here) + relative
        home = self._plan.host.home
        return "~" + path.removeprefix(home) if within(path, home) and home != "/" else path

    @property
    def keys(self) -> dict[str, Any]:
        """Without any path that a wider grant already covers."""
        keys = self._values | {key: sorted(entries) for key, entries in self._lists.items()}
        writable = [self._plan.workspace] * (keys.get("workspace.mode") == "write")
        for key in ("files.write", "files.read"):
            kept: list[str] = []
            for path in keys.pop(key, []):
                if not any(within(path, other) for other in (*writable, *kept)):
                    kept.append(path)
            writable += kept
            if kept:
                keys[key] = [self._spelled(path) for path in kept]
        return dict(sorted(keys.items()))
