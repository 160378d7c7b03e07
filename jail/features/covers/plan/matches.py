"""Rules for what the profile's patterns match. Imported only for a profile that has one."""

import os
from collections.abc import Iterator

from jail.errors import ProfileError
from jail.features.covers.matching import KEYS, PlacedPattern, Search
from jail.features.covers.plan.search import Searched, Walk
from jail.linux import inodes
from jail.plan import system
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.rules import Access, ancestors, within
from jail.policy import patterns
from jail.policy.options import Request
from jail.policy.profile import Profile

_MOST_WARNINGS = 10


def add(draft: Draft, request: Request) -> Searched:
    """Call after the grants and the plain names are in the draft."""
    entries = list(_entries(draft, request.profile))
    hidden = {rule.path for rule in draft.rules if rule.access == Access.HIDE}
    hidden |= {draft.host.resolve(path).path for path in draft.host.state_dirs}
    mounted = {rule.path for rule in draft.rules if rule.mount_at}
    mounted -= {rule.path for rule in draft.rules_in_place if rule.is_grant}
    search = Search(entries, _roots(draft, entries), hidden, mounted)
    dependencies = Dependencies(draft.host)
    walk = Walk(search, lambda directory, _: dependencies.add(directory), draft.host.machine)
    walk.everything()
    for rule in walk.found.values():
        if draft.host.resolve(rule.path).links:
            draft.rules.append(rule)  # On the link itself: a jail may have chosen its target.
        else:
            draft.restrict(rule.path, rule.access, rule.why, rule.rank)
    draft.warnings += list(_open_targets(draft, search, walk))[:_MOST_WARNINGS]
    draft.warnings += _without_effect(draft, request, entries, walk)
    return Searched(search, frozenset(walk.found))


def _entries(draft: Draft, profile: Profile) -> Iterator[PlacedPattern]:
    """An entry stays a pattern if it also exists as written: a jail can make a file `*.pem`."""
    for access, key in KEYS.items():
        listed = profile.hide if access == Access.HIDE else profile.protect
        for given in filter(patterns.is_pattern, listed):
            try:
                pattern = patterns.parse(given)
            except ValueError as error:
                if draft.host.resolve(draft.locate(given)).mode:
                    continue
                raise ProfileError(f"{key}: {given} is not a valid pattern: {error}") from None
            base = draft.host.resolve(draft.locate(pattern.base))
            link = draft.planted_link(base)
            if link and pattern.negated:
                continue  # Followed, the link would let a jail choose what is left open.
            if link:
                raise ProfileError(
                    f"{key}: {given} leads through the link {link}, which jailed code could have "
                    f"made; if you mean {base.path}, start the pattern there"
                )
            if within(base.path, "/proc") or base.path == "/dev":
                raise ProfileError(f"{key}: {given} cannot apply: the jail has its own {base.path}")
            yield PlacedPattern(given, access, pattern, base.path)


def _roots(draft: Draft, entries: list[PlacedPattern]) -> dict[str, bool]:
    """The grants, and where patterns start outside them, as in a toolchain or in /usr."""
    in_place = sorted((r for r in draft.rules_in_place if r.is_grant), key=lambda rule: rule.rank)
    granted = {rule.path: rule.access == Access.WRITE for rule in in_place}
    # A read-only mount takes nothing away from another grant of the same files.
    writable = [rule.path for rule in draft.rules if rule.access == Access.WRITE]
    for mount in (rule for rule in draft.rules if rule.mount_at):
        granted[mount.path] = any(within(mount.path, tree) for tree in writable)
    others: dict[str, bool] = {}
    bases = {e.base for e in entries if e.access == Access.HIDE and not e.pattern.negated}
    for base in sorted(bases):
        if any(within(base, root) for root in (*granted, *others)):
            continue
        is_system = any(within(base, top) for top in (*system.DIRECTORIES, "/etc"))
        is_above = any(within(path, base) for path in (*granted, draft.host.home))
        if (is_system or not is_above) and draft.host.machine.access(base, os.X_OK):
            others[base] = False
    return granted | others


class Dependencies:
    """Makes a plan go stale when a directory that was searched changes."""

    def __init__(self, host: Host) -> None:
        self._host, self._waited = host, False

    def add(self, directory: str) -> None:
        # Not `Host.names`, whose budget for following links is too small for a large project.
        self._host.depend_on_names(directory)
        if not self._waited:
            self._waited = inodes.wait_out_tick(self._host.machine.lstat(directory).st_ctime_ns)


def _open_targets(draft: Draft, search: Search, walk: Walk) -> Iterator[str]:
    """Warn of each matching link whose target the jail can still reach under its own name."""
    hidden = {rule.path for rule in draft.rules if rule.access == Access.HIDE}
    protected = hidden | {rule.path for rule in draft.rules if rule.access == Access.PROTECT}
    for rule in walk.found.values():
        target = draft.host.resolve(rule.path)
        if not (target.links and target.mode):
            continue
        hides = rule.access == Access.HIDE
        roots = {root for root, writable in search.roots.items() if writable or hides}
        covered = hidden if hides else protected
        above = {target.path, *ancestors(target.path)}
        if above & roots and not above & covered:
            yield (
                f"{rule.why}, which matches the link {rule.path} but not its target; "
                f"to {rule.access} that too, add {target.path}"
            )


def _without_effect(
    draft: Draft, request: Request, entries: list[PlacedPattern], walk: Walk
) -> Iterator[str]:
    started = set()
    for given, access, pattern, base in entries:
        if not pattern.negated:
            started.add(access)
        if given in walk.used or draft.host.resolve(draft.locate(given)).mode:
            continue
        if pattern.negated:
            if access not in started:
                yield f"{KEYS[access]}: {given} does nothing: ! only excepts from earlier patterns"
        elif given.startswith("/") and _meant_for_workspace(draft, pattern, base):
            yield f"{KEYS[access]}: {given} starts at the root; for the workspace, write .{given}"
        elif access == Access.HIDE and given in request.hide_options:
            yield f"nothing to hide: {given} matches nothing"


def _meant_for_workspace(draft: Draft, pattern: patterns.Pattern, base: str) -> bool:
    """In a .gitignore file, a leading slash means the top of the project."""
    if base == "/":
        return len(pattern.globs) == 1
    return not draft.host.resolve(base).mode and draft.host.resolve(draft.workspace + base).is_dir
