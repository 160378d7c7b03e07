"""What changes in a plan when the workspace is staged."""

import os

from jail.plan.planner import Planner
from jail.plan.rules import Access, Rank
from jail.protocol.spec import Spec, Step, StepKind


class StagePlanner(Planner):
    def add_grants(self) -> None:
        """Through a grant above it, a command could otherwise put another tree in its place."""
        parent = os.path.dirname(self.draft.workspace)
        self.draft.restrict(parent, Access.PIN, "it holds the staged workspace", Rank.SAFEGUARD)

    def adjust_spec(self, spec: Spec) -> Spec:
        overlay = Step(StepKind.OVERLAY, self.draft.workspace, layers=(self.draft.workspace,))
        return spec._replace(steps=(overlay, *spec.steps))
