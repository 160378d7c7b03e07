"""The plan: one value behind the real run, --dry-run, `why` and `verify`. `phases.py` makes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

from jail.facts import Facts
from jail.plan.host import Host
from jail.plan.rules import Rule, Rules, places_of
from jail.policy.profile import Profile
from jail.protocol.spec import Spec, Supplied

if TYPE_CHECKING:
    from jail.result import Verdict


class Plan(NamedTuple):
    profile: Profile
    host: Host
    workspace: str  # On the host; `spec.cwd` is where the jail has it.
    start_directory: str  # Where commands start, and the relative paths of file methods.
    rules: Rules
    spec: Spec
    env: dict[str, str]
    fixed_env: dict[str, str | None]  # As `JailDraft.fixed_variables`.
    create: tuple[str, ...]  # Directories to make in the workspace first.
    notes: tuple[str, ...]  # Empty files to make in the state directory first.
    unprotected: tuple[str, ...]  # To be protected, but not there to mount on.
    absent: tuple[Rule, ...]  # Hidden paths that do not exist yet, under their host names.
    loaders: frozenset[str]  # Executable, but not to be run as programs.
    warnings: tuple[str, ...]
    other_root: OtherRoot | None
    facts: Facts  # What features have planned for their own use.

    @property
    def is_staged(self) -> bool:
        return self.profile.workspace_mode == "stage"

    def places_of(self, on_host: str) -> dict[str, Rule]:
        return places_of(self.rules, on_host, self.workspace, self.spec.cwd)

    def as_opened(self, supplied: Supplied) -> Plan:
        """For verdicts on an open jail, whose commands may have changed its root."""
        return self._replace(other_root=self.other_root and self.other_root.as_opened(supplied))


class OtherRoot(Protocol):
    """A root filesystem in place of the host's system. It answers for `verdicts.py`."""

    def as_opened(self, supplied: Supplied) -> Self:
        """The same with what the commands of one open jail change in it."""

    def locate(self, plan: Plan, given: str) -> tuple[str, int]: ...

    def file_rule(self, plan: Plan, path: str) -> Verdict | None:
        """None for a path that lies in a grant."""

    def execution(self, plan: Plan, name: str, search: str | None) -> Verdict: ...
