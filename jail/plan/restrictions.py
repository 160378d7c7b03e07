"""What the profile hides and protects."""

from jail.errors import ProfileError
from jail.plan.draft import Draft
from jail.plan.rules import Rank, within
from jail.policy.options import Request


def add(draft: Draft, request: Request) -> None:
    for given in request.profile.protect:
        draft.restrict(draft.locate(given), "protect", f"workspace.protect has {given}", Rank.READ)
    for given in request.profile.hide:
        path = draft.host.resolve(draft.locate(given))
        if not path.links and (
            path.path == "/" or within(path.path, "/proc") or path.path == "/dev"
        ):
            raise ProfileError(
                f"files.hide: the jail has its own {path.path}, which cannot be hidden"
            )
        hidden = draft.restrict(draft.locate(given), "hide", f"files.hide has {given}", Rank.HIDE)
        if not hidden and given in request.hide_options:
            draft.warnings.append(f"nothing to hide at {draft.locate(given)}")
    for source in request.profile.sources:
        draft.restrict(source, "protect", "the profile in use", Rank.SAFEGUARD)
