"""Covering the logins that the host adds to a read-only repository while a jail is open."""

import os

from jail.errors import SetupError
from jail.features.covers.owner.part import Covers
from jail.features.secrets.plan.git_logins import WHY, PlannedLogins, git_dirs_in
from jail.owner.guard import Guard
from jail.owner.launcher import Launcher
from jail.owner.part import Opening
from jail.owner.watching import Watch
from jail.plan.rules import Access, Rank, Rule, within
from jail.plan.walk import Walk


class LoginGuard(Guard):
    can_wait = True
    what_failed = "the logins in its repositories could not be kept hidden"

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._plan, self._planned = opening.plan, opening.plan.facts[PlannedLogins]
        self._covers = next(part for part in opening.parts if isinstance(part, Covers))
        self._repositories = list(self._planned.repositories)
        self._done, self._began = set(self._planned.covered), opening.began
        self._directories: dict[str, list[str]] = {}  # Those to watch, by repository.
        self._walked: list[str] = []

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher
        if self._repositories:
            self._cover_new(self._repositories, since=self._began)
            self.begin_watching(launcher, _may_have_login)

    def follow(self, walked: Walk) -> None:
        """Take on the repositories that have come into the workspace since the plan was made."""
        with self.turn():
            before, self._walked = self._walked, git_dirs_in(walked)
            found = self._planned.read_only_among(self._walked) if self._walked != before else []
            if not (new := [*filter(os.path.isdir, set(found).difference(self._repositories))]):
                return
            self._repositories += new
            self._cover_new(new)
            if self._watch:
                self.look_everywhere()  # Which also has the watch cover them.
            elif self.opener.is_this_process:
                self.begin_watching(self._launcher, _may_have_login)

    def check(self, changed: set[str] | None) -> None:
        heard = (each for each in self._repositories if any(within(p, each) for p in changed or ()))
        self._cover_new(self._repositories if changed is None else list(heard))

    def extend(self, watch: Watch) -> None:
        watch.cover((), (path for paths in self._directories.values() for path in paths))

    def _cover_new(self, repositories: list[str], since: float | None = None) -> None:
        from jail.features.git.storage import login_covers

        rules = {}
        for repository in repositories:
            search = login_covers.search_of(repository).refresh(since=since)
            self._directories[repository] = search.directories
            for path, cover in search.covers.items():
                if path in self._done or login_covers.grant_for(path) in self._planned.granted:
                    continue
                rules[Rule(path, Access.BLANK, WHY, Rank.SAFEGUARD, False)] = cover
                if not cover:
                    self.warn(login_covers.warning_for(path))
        if rules and not self.opener.is_this_process:
            raise SetupError("a new one has come, which only the process that opened it can cover")
        self._done.update(rule.path for rule in rules)
        self._covers.restrict(rules, is_told=True)


def _may_have_login(path: str) -> bool:
    """An editor's `git status` rewrites the index all the time."""
    return os.path.basename(path) not in ("index", "index.lock")
