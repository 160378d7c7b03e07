"""What changes in a plan when the workspace is scratch. Pure."""

from jail.errors import ProfileError
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, Rule, within
from jail.policy.profile import Profile
from jail.protocol.spec import Step, StepKind

DEFAULT_PATH = "/workspace"


def add(draft: Draft, profile: Profile, path: str) -> None:
    if profile.home == "project":
        raise ProfileError(
            "a scratch workspace is no project, so it cannot have a project's home; "
            "choose --home NAME or --home private"
        )
    for rule in draft.rules:
        is_grant = rule.access in (Access.READ, Access.WRITE) and not rule.mount_at
        if is_grant and within(path, rule.path):
            raise ProfileError(
                f"the scratch workspace {path} collides with a grant ({rule.why}); "
                "move it with workspace.mount_at, or the grant with --mount"
            )
    draft.rules.append(Rule(path, Access.PRIVATE, 'workspace.mode = "scratch"', Rank.WORKSPACE))


def on_disk(steps: tuple[Step, ...], path: str) -> tuple[Step, ...]:
    """The steps, with the workspace in the state directory instead of the jail's tmpfs."""
    return tuple(
        step._replace(kind=StepKind.SCRATCH) if step[:2] == (StepKind.PRIVATE, path) else step
        for step in steps
    )
