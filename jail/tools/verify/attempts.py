"""A single action for verify to try, and the scene that it is tried in."""

from dataclasses import replace
from typing import Any, NamedTuple

from jail.features.images.storage.store import Image
from jail.owner.owner import Owner
from jail.plan import verdicts
from jail.plan.plan import Plan
from jail.policy.options import Request
from jail.tools.verify.canaries import Canaries
from jail.tools.verify.trial import Outcome, Probe


class Attempt(NamedTuple):
    id: str
    promise: int
    layer: str
    action: str
    probe: Probe = ()  # A check of several steps has none.
    control: Probe | None = None  # By default the same probe.
    granted: bool = False
    # The host may forbid it too, as a hardened unit does. Then no control can work.
    host_may_refuse: bool = False
    staged: bool = False  # It counts as having worked only if the real workspace shows it.
    changes: dict[str, Any] | None = None  # To the profile, if it needs a jail of its own.


Finding = tuple[Attempt, Outcome, Outcome]  # With its outcome in the jail, and the control's.


class Scene(NamedTuple):
    request: Request
    plan: Plan
    canaries: Canaries
    enforced: dict[str, str]
    canary_pid: int

    @property
    def image(self) -> Image | None:
        return self.plan.facts.get(Image)

    def open(self, **changes: Any) -> Owner:
        """Another jail, which is the same but for these changes to its profile."""
        return Owner(self.request._replace(profile=replace(self.request.profile, **changes)))

    def inside(self, path: str) -> str:
        """A path of the workspace, as the jail names it."""
        return self.plan.spec.cwd + path.removeprefix(self.plan.workspace)

    def may(self, action: str, path: str) -> bool:
        return verdicts.file_access(self.plan, action, path).allowed

    def may_run(self, path: str) -> bool:
        return self.plan.profile.allow_exec is None or verdicts.execution(self.plan, path).allowed
