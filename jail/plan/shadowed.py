"""Host paths that lie where `workspace.mount_at` puts the workspace."""

from jail.errors import ProfileError
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, Rule, within

_GRANTS = (Access.READ, Access.WRITE, Access.DEVICE)


def leave_out(draft: Draft, rules: list[Rule], mount_at: str) -> list[Rule]:
    """`rules` without those about host files that the workspace lies over.

    A grant there stays, with its restrictions, if the workspace has a place to mount it on.
    """

    def is_under(rule: Rule) -> bool:
        return rule.path == rule.origin and within(rule.path, mount_at) and not rule.mount_at

    shown: list[str] = []
    is_warned = False
    for rule in sorted(filter(is_under, rules), key=lambda rule: rule.path):
        if rule.access not in _GRANTS or any(within(rule.path, top) for top in shown):
            continue
        if _has_mount_point(draft, rule, mount_at):
            shown.append(rule.path)
        elif rule.rank > Rank.SYSTEM:
            raise ProfileError(
                f"workspace.mount_at: {mount_at} collides with {rule.path} ({rule.why}); "
                "choose another path"
            )
        elif not is_warned:
            is_warned = True
            draft.warnings.append(
                f"the jail does not have the host's {rule.path}, or anything else in {mount_at}, "
                "since workspace.mount_at puts the workspace there"
            )
    return [r for r in rules if not is_under(r) or any(within(r.path, top) for top in shown)]


def _has_mount_point(draft: Draft, rule: Rule, mount_at: str) -> bool:
    if rule.path == mount_at:
        return False
    found = draft.host.resolve(draft.workspace + rule.path.removeprefix(mount_at))
    return bool(found.mode) and not found.links and found.is_dir == rule.is_dir
