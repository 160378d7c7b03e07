"""Covers for the logins in read-only repositories. A jail has private copies of the others."""

import os
import stat
from collections.abc import Iterator

from jail.plan import walk
from jail.plan.planner import Planner
from jail.plan.rules import Access, Rank, ancestors, deepest, within
from jail.policy import git_logins
from jail.protocol.spec import Spec, Step, StepKind

_WHY = "it has a login, so the jail reads a copy without that"


class CoveredConfigs(dict[str, str]):
    """What each reads as, by the host's path."""


class GitConfigPlanner(Planner):
    def before_settling(self) -> None:
        """The repository of a linked worktree has been granted by now."""
        draft, host = self.draft, self.draft.host
        draft.facts.add(covered := CoveredConfigs())
        rules = [r for r in draft.rules_in_place if r.visible and r.access != Access.PIN]
        writable = {rule.path: True for rule in rules if rule.access == Access.WRITE}
        writable |= {rule.path: False for rule in rules if rule.access != Access.WRITE}
        writable |= {r.path: True for r in draft.rules if r.mount_at and r.access == Access.WRITE}
        # A private repository also stands in for its submodules' git directories.
        found = dict.fromkeys(self._git_dirs())
        private = {each for each in found if each.endswith("/.git") and deepest(writable, each)}
        pending = [
            each
            for each in found
            if not deepest(writable, each) and private.isdisjoint(ancestors(each))
        ]
        for git_dir in pending:
            if host.exists(f"{git_dir}/HEAD") and host.resolve(f"{git_dir}/config").is_file:
                content = host.read(config := f"{git_dir}/config", git_logins.LARGEST_CONFIG)
                if cleaned := git_logins.cover_for(os.fsdecode(content)):
                    draft.restrict(config, Access.BLANK, _WHY, Rank.SAFEGUARD)
                    covered[host.resolve(config).path] = cleaned
                pending.append(f"{git_dir}/modules")
            elif "/modules" in git_dir and stat.S_ISDIR(host.mode(git_dir)):
                pending += (f"{git_dir}/{name}" for name in host.names(git_dir))

    def _git_dirs(self) -> Iterator[str]:
        """The places where one may be: anywhere in the workspace, and at the top of a grant."""
        draft, host = self.draft, self.draft.host
        is_linked = False
        if draft.profile.has_host_workspace:
            found = walk.shared(host.resolve(host.state_dir).path, [draft.workspace], host.machine)
            found.refresh(since=draft.began)
            yield from (f"{top}/.git" for top in found.work_trees if within(top, draft.workspace))
            yield from found.bare
            is_linked = stat.S_ISREG(host.mode(f"{draft.workspace}/.git"))
        for rule in draft.rules:
            if rule.visible and rule.is_dir and (is_linked or rule.rank > Rank.WORKSPACE):
                yield from (rule.path, f"{rule.path}/.git")

    def adjust_spec(self, spec: Spec) -> Spec:
        rules, covered = self.draft.settled, self.draft.facts[CoveredConfigs]

        def filled(step: Step) -> Step:
            rule = rules.get(step.target) if step.kind == StepKind.BLANK else None
            cleaned = covered.get(rule.origin or "") if rule else None
            return step._replace(source=cleaned) if cleaned else step

        return spec._replace(steps=tuple(map(filled, spec.steps))) if covered else spec
