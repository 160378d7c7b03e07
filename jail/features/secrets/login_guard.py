"""Keeping the copies without logins up to date while the host works in a read-only repository."""

import os
from collections.abc import Iterable

from jail.errors import SetupError
from jail.features.covers.owner.part import Covers
from jail.features.secrets.plan.git_logins import WHY, PlannedLogins, git_dirs_in
from jail.owner.guard import Guard
from jail.owner.launcher import Launcher
from jail.owner.part import Opening
from jail.owner.watching import Watch
from jail.plan.rules import Access, Rank, Rule, ancestors, within
from jail.plan.walk import Walk


class LoginGuard(Guard):
    can_wait = True
    what_failed = "the logins in its repositories could not be kept hidden"

    def __init__(self, opening: Opening) -> None:
        super().__init__(opening)
        self._plan, self._planned = opening.plan, opening.plan.facts[PlannedLogins]
        self._covers = next(part for part in opening.parts if isinstance(part, Covers))
        self._repositories = list(self._planned.repositories)
        self._shown, self._began = dict(self._planned.covered), opening.began
        self._secret: set[str] = set()
        self._directories: dict[str, list[str]] = {}  # Those to watch, by repository.
        self._walked: list[str] = []

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher
        if self._repositories:
            self._cover_new(self._repositories, since=self._began)
            self.begin_watching(launcher, _may_have_login)

    def leave(self, secret_files: Iterable[str]) -> None:
        """A jail may have planted a repository around these, or a hard link to one."""
        with self.turn():
            self._secret.update(secret_files)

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
        def is_heard(repository: str) -> bool:
            return any(within(p, repository) or within(repository, p) for p in changed or ())

        self._cover_new([each for each in self._repositories if changed is None or is_heard(each)])

    def extend(self, watch: Watch) -> None:
        """The directories above tell when a repository is cloned again at the same path."""
        above = (each for repository in self._repositories for each in ancestors(repository))
        names = [each for each in above if within(each, self._plan.workspace)]
        watch.cover(names, (path for paths in self._directories.values() for path in paths))

    def _cover_new(self, repositories: list[str], since: float | None = None) -> None:
        from jail.features.git.storage import login_covers

        covers: dict[str, str] = {}
        for repository in repositories:
            found = login_covers.search(repository, since=since)
            self._directories[repository] = found.directories
            former = (p for p in self._shown if within(p, repository) and p not in found.covers)
            covers |= {path: login_covers.copy_of(path) for path in former} | found.covers
            empty = (p for p, cover in found.covers.items() if not cover and p not in self._shown)
            if first := next(filter(self._may_cover, empty), None):
                self.warn(login_covers.warning_for(first))
        new = {
            p: covers[p] for p in covers if covers[p] != self._shown.get(p) and self._may_cover(p)
        }
        if new and not self.opener.is_this_process:
            if new.keys() <= self._shown.keys():
                return  # The opener's watcher brings these up to date.
            raise SetupError("a new one has come, which only the process that opened it can cover")
        self._shown |= new
        rules = {Rule(path, Access.BLANK, WHY, Rank.SAFEGUARD, False): new[path] for path in new}
        self._covers.restrict(rules, is_told=True)

    def _may_cover(self, path: str) -> bool:
        return path not in self._secret and self._planned.may_cover(path)


def _may_have_login(path: str) -> bool:
    """An editor's `git status` rewrites the index all the time."""
    return os.path.basename(path) not in ("index", "index.lock")
