"""What the profile hides and protects."""

import os
from collections.abc import Iterable, Iterator

from jail.errors import ProfileError
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, within
from jail.policy.options import Request
from jail.policy.patterns import is_pattern


def add(draft: Draft, request: Request) -> None:
    _refuse_mount_targets(draft, "workspace.protect", request.profile.protect)
    _refuse_mount_targets(draft, "files.hide", request.profile.hide)
    for given in _names(draft, request.profile.protect):
        why = f"workspace.protect has {given}"
        draft.restrict(draft.locate(given), Access.PROTECT, why, Rank.READ)
    for given in _names(draft, request.profile.hide):
        path = draft.locate(given)
        real, _, links = draft.host.resolve(path)
        if not links and (real in ("/", "/dev") or within(real, "/proc")):
            raise ProfileError(f"files.hide: the jail has its own {real}, which cannot be hidden")
        hidden = draft.restrict(path, Access.HIDE, f"files.hide has {given}", Rank.HIDE)
        if not hidden and given in request.hide_options:
            draft.warnings.append(f"nothing to hide at {path}")
    for source in request.profile.sources:
        draft.restrict(source, Access.PROTECT, "the profile in use", Rank.SAFEGUARD)


def _refuse_mount_targets(draft: Draft, key: str, entries: tuple[str, ...]) -> None:
    """An entry that names a mount's files as the jail sees them would cover nothing."""
    moved = [rule for rule in draft.rules if rule.mount_at not in ("", rule.path)]
    for mount in sorted(moved, key=lambda rule: rule.mount_at, reverse=True):  # Deepest first.
        for given in entries:
            path = os.path.normpath(draft.locate(given))
            if within(path, mount.mount_at) and not draft.host.resolve(path).mode:
                raise ProfileError(
                    f"{key} takes host paths, but {given} lies in the mount at {mount.mount_at}; "
                    f"write {mount.path}{path.removeprefix(mount.mount_at)}"
                )


def _names(draft: Draft, entries: Iterable[str]) -> Iterator[str]:
    """The plain names, and the patterns that exist as written, such as `pages/[id].tsx`."""
    for given in entries:
        if not is_pattern(given):
            yield given
            continue
        found = draft.host.resolve(draft.locate(given))
        if found.mode and not draft.planted_link(found):
            yield given
