"""Warning that a run left something which the host would later execute.

A mount cannot protect a file that does not exist yet, so this is a check after the fact, of a
fixed list and a bounded search. Staging is the complete answer.
"""

import collections
import itertools
import os
import time
from collections.abc import Iterator

from jail.features.git import storage as git_state
from jail.features.git.owner.commit_watch import CommitWatch
from jail.features.git.plan.index import Index
from jail.features.git.plan.planning import PlannedGit
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening, Part
from jail.plan.file_marks import FileMarks
from jail.plan.host import Host
from jail.plan.rules import Access, decide, names_in_jail, within
from jail.policy import executed
from jail.policy.options import Request

_CLOCK_REALTIME_COARSE = 5  # The clock of file timestamps.
_SEARCH_BUDGET = 128
_MAX_NAMES = 64
_MAX_GITLINKS = 2048


class WorkspaceWatch(Part):
    def __init__(self, opening: Opening) -> None:
        self._plan = plan = opening.plan
        self._log = opening.log
        self._git = plan.facts[PlannedGit]
        self._writes_workspace = plan.profile.workspace_mode == "write"
        self._armed = self._writes_workspace or any(
            map(self._is_writable, (*self._git.git_dirs, *plan.unprotected))
        )
        self._said: set[str] = set()
        self._gitlinks = set(self._git.gitlinks)
        self._needs_last_look = False

    def start(self, launcher: Launcher) -> None:
        self._launcher, self._commits = launcher, CommitWatch(self._plan)
        self._start()

    def hand_over(self, asked: Request) -> None:
        """Take the workspace as it is now for the host's own doing."""
        self._commits.reset()
        self._start()

    def before_use(self, last: bool) -> None:
        self._needs_last_look = not last

    def review(self, finished: Finished, mark: int) -> None:
        if finished.close_jail and self._armed and not self._launcher.is_vacated:
            finished.close_jail()
        is_brief = finished.argv and finished.duration <= 0.05 and not finished.close_jail
        finished.changed += self._check(thorough=not is_brief)
        if finished.argv:
            stage, exit_code = self._launcher.supplied.upper_directory, finished.ending.exit_code
            finished.warnings += self._commits.check(
                finished.argv, exit_code, stage and f"{stage}/upper"
            )

    def close(self) -> None:
        if self._needs_last_look:  # A server may have written since its command ended.
            for path in self._check(thorough=True):
                self._log.write("change", "high", "changed", path, rule=executed.WARNING)

    def _start(self) -> None:
        self._since = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self._top_changed = self._since
        self._seen = self._look()
        checked_out = (each for each in self._git.repositories if each.work_tree)
        self._indexes = {each: _changed_at(f"{each.git_dir}/index") for each in checked_out}

    def _look(self) -> FileMarks:
        marks, top = FileMarks(), self._plan.workspace
        if not self._armed:
            return marks
        if self._writes_workspace and not marks.mode(f"{top}/.git"):
            marks.note_content(f"{top}/.git")
        paths = [f"{top}/{name}" for name in executed.FILES + executed.DIRECTORIES]
        paths += (f"{git}/{name}" for git in self._git.git_dirs for name in executed.IN_GIT)
        paths += self._plan.unprotected
        for path in filter(self._is_writable, paths):
            parent = os.path.dirname(path)
            if os.path.dirname(parent) == top and not marks.mode(parent):
                continue  # Its parent's arrival is watched, which is cheaper.
            marks.note_content(path)
            if os.path.isdir(path) and not os.path.islink(path):
                for name in Host().names(path, _MAX_NAMES):
                    marks.note_content(f"{path}/{name}")
        self._paths = paths
        return marks

    def _is_writable(self, path: str) -> bool:
        if self._plan.is_staged and within(path, self._plan.workspace):
            return False
        for name in names_in_jail(self._plan.rules, path):
            if (rule := decide(self._plan.rules, name)) and rule.access == Access.WRITE:
                return True
        if within(path, self._plan.workspace) and self._plan.profile.has_host_workspace:
            path = self._plan.spec.cwd + path.removeprefix(self._plan.workspace)
        rule = decide(self._plan.rules, path)
        return rule is not None and rule.access == Access.WRITE

    def _check(self, *, thorough: bool) -> list[str]:
        """The paths that are new or changed since the last check."""
        if not self._armed:
            return []
        found: list[str] = []
        if changed := self._seen.changed():
            self._seen = self._look()
            for path in filter(os.path.lexists, changed):
                below = [p for p in self._paths if p.startswith(path + "/")]
                is_parent = below and not path.endswith("/.git")
                found += filter(os.path.lexists, below) if is_parent else [path]
        nested = list(self._new_gitlinks())
        if self._writes_workspace and (thorough or self._top_has_changed()):
            nested += self._nested_repositories()
        if nested := [path for path in nested if path not in self._said]:
            self._said.update(nested)
            git_state.remember_repositories(self._plan.workspace, map(os.path.dirname, nested))
        return [path for path in dict.fromkeys(found + nested) if not _is_only_samples(path)]

    def _new_gitlinks(self) -> Iterator[str]:
        """Unprotected repositories, at any depth, that an index now sends the host's git into."""
        known = {each.work_tree for each in self._indexes}
        for repository, before in list(self._indexes.items()):
            self._indexes[repository] = now = _changed_at(f"{repository.git_dir}/index")
            if now != before:
                index = Index(Host(), repository.git_dir, repository.hash_name)
                names = itertools.islice(index.gitlinks(), _MAX_GITLINKS)
                self._gitlinks.update(
                    os.path.normpath(f"{repository.work_tree}/{n}") for n in names
                )
        for path in sorted(self._gitlinks - known):
            if os.path.lexists(f"{path}/.git") and self._is_writable(f"{path}/.git"):
                yield f"{path}/.git"

    def _top_has_changed(self) -> bool:
        before, self._top_changed = self._top_changed, _changed_at(self._plan.workspace)
        return self._top_changed != before

    def _nested_repositories(self) -> Iterator[str]:
        """Breadth first, directories changed since the jail opened before the rest."""
        pending, budget = collections.deque([self._plan.workspace]), _SEARCH_BUDGET
        while pending and budget > 0:
            directory, budget = pending.popleft(), budget - 4
            try:
                with os.scandir(directory) as entries:
                    listed = [entry for entry, _ in zip(entries, range(budget), strict=False)]
            except OSError:
                continue
            budget -= len(listed) // 4
            names = {entry.name for entry in listed}
            is_bare = "HEAD" in names and not names.isdisjoint(("objects", "commondir"))
            if is_bare and self._is_new_repository(directory):
                yield f"{directory}/config"
            for entry in listed:
                if entry.name != ".git" and entry.is_dir(follow_symlinks=False):
                    budget -= 1
                    if self._is_new_repository(f"{entry.path}/.git"):
                        yield f"{entry.path}/.git"
                    fresh = _changed_at(entry.path) >= self._since
                    (pending.appendleft if fresh else pending.append)(entry.path)

    def _is_new_repository(self, dot_git: str) -> bool:
        if not (changed := _changed_at(dot_git)):
            return False
        if os.path.isdir(dot_git):
            changed = max(_changed_at(f"{dot_git}/{name}") for name in executed.IN_GIT)
        return changed >= self._since


def _is_only_samples(path: str) -> bool:
    """Whether `path` is a sample hook, or a hooks directory that has nothing else."""
    if os.path.basename(path) != "hooks" or os.path.islink(path):
        return executed.is_sample_hook(path) and not os.path.islink(path)
    names = Host().names(path, _MAX_NAMES)
    return 0 < len(names) < _MAX_NAMES and all(name.endswith(".sample") for name in names)


def _changed_at(path: str) -> int:
    try:
        return os.lstat(path).st_ctime_ns
    except OSError:
        return 0
