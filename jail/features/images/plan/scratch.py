"""What changes in a plan when the workspace is scratch."""

from typing import TYPE_CHECKING

from jail.errors import ProfileError
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.rules import Access, Rank, Rule, Rules, enclosing, within
from jail.policy.profile import Profile
from jail.protocol.spec import Step, StepKind

if TYPE_CHECKING:
    from jail.features.images.storage.store import Image

DEFAULT_PATH = "/workspace"


def add(draft: Draft, profile: Profile, path: str) -> None:
    if profile.home == "project":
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


def inherited(host: Host, digest: str | None) -> "Image | None":
    """For a fork that has no image, its parent's workspace."""
    if digest is None:
        return None
    from jail.features.images.storage import store

    return store.find(host.resolve(host.state_dir).path, digest)


def on_disk(steps: tuple[Step, ...], path: str, files: "Image | None") -> tuple[Step, ...]:
    """The steps, with the workspace in the state directory instead of the jail's tmpfs."""
    layers = files.layers if files else ()
    return tuple(
        step._replace(kind=StepKind.SCRATCH, layers=layers) if _is_mount(step, path) else step
        for step in steps
    )


def in_image(steps: tuple[Step, ...], path: str, rules: Rules) -> tuple[Step, ...]:
    """The steps, with the workspace as a plain directory of the root, so that snapshots have it."""
    if outer := enclosing(rules, path):
        raise ProfileError(f"workspace.mount_at: with an image, it cannot lie in {outer.path}")
    return tuple(step for step in steps if not _is_mount(step, path))


def _is_mount(step: Step, path: str) -> bool:
    return (step.kind, step.target) == (StepKind.PRIVATE, path)
