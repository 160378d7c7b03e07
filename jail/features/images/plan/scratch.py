"""What changes in a plan when the workspace is scratch."""

from jail.errors import ProfileError
from jail.features.images.storage import store
from jail.plan import system
from jail.plan.plan import Plan
from jail.plan.planner import Planner
from jail.plan.rules import Access, Rank, Rule, enclosing, within
from jail.protocol.spec import Spec, StepKind

DEFAULT_PATH = "/workspace"


class ScratchPlanner(Planner):
    _inherited: store.Image | None = None  # For a fork that has no image, its parent's workspace.

    def before_settling(self) -> None:
        draft = self.draft
        draft.cwd = path = system.workspace_path(draft.profile, DEFAULT_PATH, draft.system_dirs)
        if draft.profile.home == "project":
            raise ProfileError(
                "a scratch workspace is no project, so it cannot have a project's home; "
                "choose --home NAME or --home private"
            )
        for rule in draft.rules_in_place:
            if rule.access in (Access.READ, Access.WRITE) and within(path, rule.path):
                raise ProfileError(
                    f"the scratch workspace {path} collides with a grant ({rule.why}); "
                    "move it with workspace.mount_at, or the grant with --mount"
                )
        draft.rules.append(Rule(path, Access.PRIVATE, 'workspace.mode = "scratch"', Rank.WORKSPACE))

    def adjust_spec(self, spec: Spec) -> Spec:
        """Take the workspace out of the jail's tmpfs."""
        draft, steps = self.draft, list(spec.steps)
        at = [step[:2] for step in steps].index((StepKind.PRIVATE, draft.cwd))
        if draft.other_root:  # It is a plain directory of the root, so that snapshots have it.
            if outer := enclosing(draft.settled, draft.cwd):
                raise ProfileError(
                    f"workspace.mount_at: with an image, it cannot lie in {outer.path}"
                )
            del steps[at]
        else:
            if digest := draft.request.scratch_from:
                self._inherited = store.find(draft.host.resolve(draft.host.state_dir).path, digest)
            layers = self._inherited.layers if self._inherited else ()
            steps[at] = steps[at]._replace(kind=StepKind.SCRATCH, layers=layers)
        return spec._replace(steps=tuple(steps))

    def conclude(self, plan: Plan) -> None:
        if self._inherited:
            plan.facts.add(self._inherited)
