"""The covers of a plan: the mounts that hide, protect or pin a path inside a grant."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jail.features.covers.messages import Cover
from jail.plan import layout
from jail.plan.plan import Plan
from jail.plan.planner import Planner
from jail.plan.rules import Access, Rank, Rule, ancestors, decide, enclosing, names_in_jail, within
from jail.policy import secret_names
from jail.policy.patterns import is_pattern
from jail.protocol.spec import CoverKind, StepKind

if TYPE_CHECKING:
    from jail.features.covers.plan.search import Searched


class PlannedCovers(dict[str, Cover]):
    """By target."""


class Renamable(NamedTuple):
    """A hidden path in a tree that a jail can write, or could. jail may rename any part of it."""

    top: str
    path: str  # From `top`.


class RenamablePaths(NamedTuple):
    hidden: list[Renamable]  # Without those that a search finds again under any name.
    grants: set[str]  # One that names a new path lifts the rule there.


class LinkTargets(list[str]):
    """The missing files that secret links lead to. They may have been renamed."""


class CoverPlanner(Planner):
    _searched: "Searched | None" = None

    def add_grants(self) -> None:
        self.draft.facts.add(LinkTargets())
        if any(map(is_pattern, self.draft.profile.hide + self.draft.profile.protect)):
            from jail.features.covers.plan import matches

            self._searched = matches.add(self.draft, self.draft.request)

    def conclude(self, plan: Plan) -> None:
        plan.facts.add(_of(plan))
        grants = {rule.path for rule in self.draft.rules if rule.is_grant}
        plan.facts.add(RenamablePaths(list(self._renamable(grants)), grants))
        if self._searched:
            plan.facts.add(self._searched)

    def _renamable(self, grants: set[str]) -> Iterator[Renamable]:
        draft = self.draft
        hidden = [
            rule.path
            for rule in (*draft.rules, *draft.absent)
            if not rule.visible
            and any(within(rule.path, grant) for grant in grants)
            and not self._is_searched_for(rule)
        ]
        for path in dict.fromkeys([*hidden, *draft.facts[LinkTargets]]):
            granted = [d for d in ancestors(path) if any(within(d, grant) for grant in grants)]
            if top := next(filter(draft.is_tainted, reversed(granted)), None):
                yield Renamable(top, path.removeprefix(f"{top}/"))

    def _is_searched_for(self, rule: Rule) -> bool:
        if rule.access == Access.BLANK:
            return secret_names.of_path(rule.path) is not None
        is_match = self._searched is not None and rule.path in self._searched.found
        return is_match and rule.rank != Rank.HIDE


def _of(plan: Plan) -> PlannedCovers:
    """What must be kept in place while the host edits. That includes future files."""
    contents = {step.target: step.source for step in plan.spec.steps if step.kind == StepKind.BLANK}
    covers = [cover for rule in plan.rules.values() if (cover := _existing(plan, rule, contents))]
    # Of the missing paths, only those that the profile names are protected when they appear.
    named = {os.path.normpath(os.path.join(plan.workspace, path)) for path in plan.profile.protect}
    protected = [Rule(path, Access.PROTECT, "", Rank.READ) for path in named & {*plan.unprotected}]
    for rule in (*protected, *plan.absent):
        covers += _for_future_file(plan, rule)
    return PlannedCovers((cover.target, cover) for cover in covers)


def added(plan: Plan, rule: Rule) -> list[Cover]:
    """The covers for a restriction, named by its host path, that came up after `plan` was made."""
    covers = list(_for_future_file(plan, rule))
    for directory in [above for cover in covers for above in ancestors(cover.target)]:
        outer = decide(plan.rules, directory)
        if outer and outer.access == Access.WRITE and outer.path != directory:
            covers.append(_cover(plan, directory, CoverKind.PIN, outer))
    return covers


def _is_overlaid(plan: Plan, source: str) -> bool:
    """By the host path, since a mount can show the stage elsewhere, or other files inside it."""
    return bool(plan.is_staged or plan.spec.mask) and within(source, plan.workspace)


def _cover(plan: Plan, target: str, kind: CoverKind, outer: Rule) -> Cover:
    grant = outer
    while (above := enclosing(plan.rules, grant.path)) and above.from_host:
        if above.host_path(grant.path) != grant.origin:  # One of `files.mounts` begins here.
            break
        grant = above
    source = outer.host_path(target)
    return Cover(target, kind, source, grant.path, _is_overlaid(plan, source))


def _existing(plan: Plan, rule: Rule, contents: dict[str, str]) -> Cover | None:
    kind, outer = layout.cover_kind(rule, plan.rules), enclosing(plan.rules, rule.path)
    if not kind or not outer:
        return None
    cover = _cover(plan, rule.path, kind, outer)
    if cover.is_overlaid and plan.is_staged:  # The host cannot rename what is on an overlay.
        return None
    return cover._replace(content=contents.get(cover.target, ""))


def _for_future_file(plan: Plan, rule: Rule) -> Iterator[Cover]:
    targets = {rule.path, *names_in_jail(plan.rules, rule.path)}
    if within(rule.path, plan.workspace):
        targets.add(plan.spec.cwd + rule.path.removeprefix(plan.workspace))
    for target in targets:
        outer = decide(plan.rules, target)
        if outer and outer.mount_at == target and outer.rank > rule.rank:
            continue  # A mount of that exact path lifts the rule at its target.
        granted = outer and outer.from_host and outer.host_path(target) == rule.path
        if outer and granted and (outer.access == Access.WRITE or not rule.visible):
            yield _cover(plan, target, CoverKind(rule.access), outer)
