"""What the profile hides and protects."""

from collections.abc import Iterable, Iterator

from jail.errors import ProfileError
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, within
from jail.policy.options import Request
from jail.policy.patterns import is_pattern


def add(draft: Draft, request: Request) -> None:
    for given in _names(draft, request.profile.protect):
        draft.restrict(
            draft.locate(given), Access.PROTECT, f"workspace.protect has {given}", Rank.READ
        )
    for given in _names(draft, request.profile.hide):
        path = draft.host.resolve(draft.locate(given))
        if not path.links and (
            path.path == "/" or within(path.path, "/proc") or path.path == "/dev"
        ):
            raise ProfileError(
                f"files.hide: the jail has its own {path.path}, which cannot be hidden"
            )
        hidden = draft.restrict(
            draft.locate(given), Access.HIDE, f"files.hide has {given}", Rank.HIDE
        )
        if not hidden and given in request.hide_options:
            draft.warnings.append(f"nothing to hide at {draft.locate(given)}")
    for source in request.profile.sources:
        draft.restrict(source, Access.PROTECT, "the profile in use", Rank.SAFEGUARD)
    if any(map(is_pattern, request.profile.hide + request.profile.protect)):
        from jail.plan import matches

        matches.add(draft, request)


def _names(draft: Draft, entries: Iterable[str]) -> Iterator[str]:
    """The plain names, and the patterns that exist as written, such as `pages/[id].tsx`."""
    for given in entries:
        if not is_pattern(given):
            yield given
            continue
        found = draft.host.resolve(draft.locate(given))
        if found.mode and not draft.planted_link(found):
            yield given
