"""Covers for the logins in read-only repositories. A jail has private copies of the others."""

import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.plan import walk
from jail.plan.plan import Plan
from jail.plan.planner import Planner
from jail.plan.rules import Access, Rank, ancestors, deepest
from jail.protocol.spec import Spec, Step, StepKind

WHY = "it has a login, so the jail reads a copy without that"


class PlannedLogins(NamedTuple):
    """By the host's paths."""

    repositories: list[str]  # The git directories that were searched.
    covered: dict[str, str]  # With what each reads as.
    granted: set[str]  # The user has named these, which lifts a cover.
    hidden: set[str]  # By other rules. A secret file's cover shows less than a copy would.
    writable: dict[str, bool]  # The deepest decides.

    def may_cover(self, path: str) -> bool:
        from jail.features.git.storage.login_covers import grant_for

        is_granted = path in self.granted or grant_for(path) in self.granted
        deciding = next((p for p in ancestors(path) if p in self.hidden or p in self.granted), "")
        return not (is_granted or path in self.hidden or deciding in self.hidden)

    def read_only_among(self, git_dirs: Iterable[str]) -> list[str]:
        """A private repository also stands in for its submodules' git directories."""
        found, writable = dict.fromkeys(git_dirs), self.writable
        private = {each for each in found if each.endswith("/.git") and deepest(writable, each)}
        read_only = (each for each in found if not deepest(writable, each))
        return [each for each in read_only if private.isdisjoint(ancestors(each))]


def git_dirs_in(walked: walk.Walk) -> list[str]:
    return [*(f"{top}/.git" for top in walked.work_trees), *walked.bare]


class LoginPlanner(Planner):
    def before_settling(self) -> None:
        """The repository of a linked worktree has been granted by now."""
        draft, host = self.draft, self.draft.host
        rules = [r for r in draft.rules_in_place if r.visible and r.access != Access.PIN]
        writable = {rule.path: True for rule in rules if rule.access == Access.WRITE}
        writable |= {rule.path: False for rule in rules if rule.access != Access.WRITE}
        writable |= {r.path: True for r in draft.rules if r.mount_at and r.access == Access.WRITE}
        hidden = {rule.path for rule in draft.rules if not rule.visible}
        draft.facts.add(planned := PlannedLogins([], {}, draft.named_grants, hidden, writable))
        for git_dir in planned.read_only_among(self._git_dirs()):
            if (found := host.resolve(git_dir)).is_dir and host.exists(f"{found.path}/HEAD"):
                planned.repositories.append(found.path)
                self._cover_logins(found.path, planned)

    def _cover_logins(self, git_dir: str, planned: PlannedLogins) -> None:
        from jail.features.git.storage import login_covers

        draft, found = self.draft, login_covers.search(git_dir, since=self.draft.began)
        # The plan does not go stale with each commit. The owner covers a reflog that gains a login.
        for path in (*found.configs, *found.covers):
            draft.host.read(path, 1)
        covers = {path: found.covers[path] for path in found.covers if planned.may_cover(path)}
        for path in covers:
            draft.restrict(path, Access.BLANK, WHY, Rank.SAFEGUARD)
        planned.covered.update(covers)
        draft.warnings += [login_covers.warning_for(p) for p in covers if not covers[p]][:1]

    def _git_dirs(self) -> Iterator[str]:
        """The places where one may be: anywhere in the workspace, and at the top of a grant."""
        draft, host = self.draft, self.draft.host
        is_linked = False
        if draft.profile.has_host_workspace:
            found = walk.shared(host.resolve(host.state_dir).path, [draft.workspace], host.machine)
            found.refresh(since=draft.began)
            yield from git_dirs_in(found)
            is_linked = stat.S_ISREG(host.mode(f"{draft.workspace}/.git"))
        for rule in draft.rules:
            if rule.visible and rule.is_dir and (is_linked or rule.rank > Rank.WORKSPACE):
                yield from (rule.path, f"{rule.path}/.git")

    def adjust_spec(self, spec: Spec) -> Spec:
        rules, covered = self.draft.settled, self.draft.facts[PlannedLogins].covered

        def filled(step: Step) -> Step:
            rule = rules.get(step.target) if step.kind == StepKind.BLANK else None
            cleaned = covered.get(rule.origin or "") if rule and rule.why == WHY else None
            return step._replace(source=cleaned) if cleaned else step

        return spec._replace(steps=tuple(map(filled, spec.steps))) if covered else spec

    def conclude(self, plan: Plan) -> None:
        plan.facts.add(self.draft.facts[PlannedLogins])
