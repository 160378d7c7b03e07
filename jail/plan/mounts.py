"""`files.mounts`: grants that the jail has at another path.

Until `place`, each is a rule under its host path, so that all that hides or protects files in a
grant finds it.
"""

import os
from collections.abc import Iterator

from jail.errors import ProfileError
from jail.plan import system
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, Rule, Rules, ancestors, enclosing, restriction, within

_RESTRICTIONS = (Access.HIDE, Access.BLANK, Access.PROTECT, Access.PIN)
_JAILS_OWN = ("/proc", "/dev", "/etc", "/tmp", "/var/tmp", "/dev/shm", system.HOME)


def place(draft: Draft, relocated: list[Rule], workspace: str) -> list[Rule]:
    """`relocated` with each mount at its target. `workspace` is the jail's name for it."""
    mounts = [rule for rule in draft.rules if rule.mount_at]
    placed = [rule for rule in relocated if not rule.mount_at]
    for mount in mounts:
        _refuse_collision(draft, mount, mounts, placed, workspace)
        # These are about files that the mount now lies over.
        placed = [rule for rule in placed if not within(rule.path, mount.mount_at)]
    for mount in mounts:
        deeper = [m.mount_at for m in mounts if m.mount_at.startswith(f"{mount.mount_at}/")]
        for rule in _rules_of(mount, draft.rules):
            path = mount.mount_at + rule.path.removeprefix(mount.path)
            if not any(within(path, other) for other in deeper):
                placed.append(rule._replace(path=path))
    return placed


def _rules_of(mount: Rule, rules: list[Rule]) -> Iterator[Rule]:
    """What narrows a grant under its host path narrows it here too. Nothing widens it."""
    yield mount
    for rule in rules:
        if rule.access == Access.READ and rule.path == mount.path:
            continue  # The mount names that very path, and says whether it is writable.
        if within(rule.path, mount.path) and (narrower := restriction(rule)):
            yield narrower


def _refuse_collision(
    draft: Draft, mount: Rule, mounts: list[Rule], others: list[Rule], workspace: str
) -> None:
    target = mount.mount_at

    def collision(what: str) -> ProfileError:
        return ProfileError(f"files.mounts: {target} collides with {what}; choose another path")

    if within(workspace, target) and workspace != system.HOME:
        raise collision(f"the workspace, {workspace}")
    is_device = within(target, "/dev") and not within(target, "/dev/shm")
    in_kernel = is_device or within(target, "/proc")
    if in_kernel or any(within(path, target) for path in (*_JAILS_OWN, *system.DIRECTORIES)):
        raise collision("a system directory")
    for other in mounts:
        if other.mount_at == target and (other.path, other.access) != (mount.path, mount.access):
            raise collision(f"another mount ({other.why})")
    for rule in others:
        is_grant = rule.rank > Rank.SAFEGUARD and rule.access not in _RESTRICTIONS
        if is_grant and within(rule.path, target):
            raise collision(f"another grant ({rule.why})")
    for path in ancestors(target):
        if path in draft.links:
            raise collision(f"{path}, which is a link to {draft.links[path]}")
        if path in draft.files:
            raise collision(f"{path}, which is a file")


def check_mount_points(draft: Draft, rules: Rules) -> None:
    """Inside another grant, a missing mount point would have to be made on the host."""
    for mount in (rule for rule in draft.rules if rule.mount_at):
        outer = enclosing(rules, mount.mount_at)
        if outer is None or not outer.from_host:
            continue
        found = draft.host.resolve(path := outer.host_path(mount.mount_at))
        if found.links or not found.mode or found.is_dir != mount.is_dir:
            kind = "a directory" if mount.is_dir else "a file"
            raise ProfileError(
                f"files.mounts: {mount.mount_at} lies in the host's {os.path.dirname(path)}, so "
                f"{path} must be {kind} there already, with no link on the way"
            )
