"""What changes in a plan when the workspace is staged."""

from jail.plan.planner import Planner
from jail.protocol.spec import Spec, Step, StepKind


class StagePlanner(Planner):
    def adjust_spec(self, spec: Spec) -> Spec:
        overlay = Step(StepKind.OVERLAY, self.draft.workspace, layers=(self.draft.workspace,))
        return spec._replace(steps=(overlay, *spec.steps))
