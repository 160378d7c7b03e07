"""Telling the user when git in the jail recorded something else than it would have outside."""

import os
import re
import shlex
import threading
from collections.abc import Iterator, Sequence

from jail.features.git.plan import index as git_index
from jail.features.git.plan.commits import PlannedCommits
from jail.features.git.plan.hidden import Hidden
from jail.features.git.plan.planning import PlannedGit
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.plan.rules import within

_LOG_TAIL = 1 << 16
_MAX_TAGS = 1 << 14
_GIT_FAILED = 128
# The reflog entries of a new commit, unlike those of a checkout, a reset or a fast-forward.
_NEW_COMMIT = (
    rb"(?m)^[^\t\n]*\t(commit|cherry-pick|revert|am\b|[^:\n]*: Merge made"
    rb"|[^:\n]*\((pick|reword|edit|squash|fixup|continue|merge)\))(?![^\n]*: fast-forward$)"
)

Mark = tuple[int, int, int] | None


def _mark(path: str) -> Mark:
    try:
        found = os.lstat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size


class CommitWatch:
    """Costs nothing unless the plan has a caveat, or hides a path in a work tree."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._lock = plan, threading.Lock()
        self._git, self._planned = (
            plan.facts[PlannedGit],
            plan.facts.get(PlannedCommits) or PlannedCommits(),
        )
        self._git_dirs = {repository.git_dir for repository in self._git.repositories}
        self._git_dirs.add(f"{plan.workspace}/.git")  # In case the command makes it.
        self._common_dirs = {repository.common_dir for repository in self._git.repositories}
        self._common_dirs.add(f"{plan.workspace}/.git")
        self._said: set[str] = set()
        self.reset()

    def reset(self) -> None:
        """Take the repositories as they are now for the host's own doing."""
        watched = [f"{each.repository.git_dir}/index" for each in self._planned.hidden]
        if self._planned.commit_caveats:
            watched += (f"{git_dir}/logs/HEAD" for git_dir in self._git_dirs)
            watched += (f"{git_dir}/COMMIT_EDITMSG" for git_dir in self._git_dirs)
        self._marks = {path: _mark(path) for path in watched}
        self._tags = self._tag_names(None) if self._planned.tag_caveats else set()

    def check(self, argv: Sequence[bytes], exit_code: int, upper: str | None) -> list[str]:
        """Warnings about the command that just ended. `upper` holds the changes of a stage."""
        warnings = list[str]()
        with self._lock:
            changed = dict(self._changed(upper))
            if self._has_committed(changed, upper):
                warnings += (
                    f"a commit differs from one made outside: {c}"
                    for c in self._planned.commit_caveats
                )
            warnings += self._damage(changed, upper)
            if self._planned.tag_caveats and (new := self._tag_names(upper) - self._tags):
                self._tags |= new
                warnings += (
                    f"a tag differs from one made outside: {c}" for c in self._planned.tag_caveats
                )
        if exit_code == _GIT_FAILED and any(b"git" in word for word in argv):
            tracked = [each for each in self._planned.hidden if each.entries]
            warnings += (_advice(each) for each in tracked[:8] if each.copy is None)
        may_be_git = os.path.basename(argv[0]) in (b"git", b"sh", b"bash")
        if exit_code == _GIT_FAILED and may_be_git and (outer := self._git.outer_repository):
            below = shlex.quote(os.path.relpath(self._plan.workspace, outer))
            warnings.append(
                f"the workspace is a subdirectory of the git repository {shlex.quote(outer)}, "
                "and the rest is not in the jail; to use git, make the repository the "
                f"workspace: --workspace {shlex.quote(outer)} --cwd {below}"
            )
        return warnings

    def _current(self, path: str, upper: str | None) -> str:
        """Where the jail's version of `path` is."""
        if upper and within(path, self._plan.workspace):
            return upper + path.removeprefix(self._plan.workspace)
        return path

    def _changed(self, upper: str | None) -> Iterator[tuple[str, Mark]]:
        """Each watched file that has changed, with its earlier mark."""
        for path, before in self._marks.items():
            if (now := _mark(self._current(path, upper))) not in (None, before):
                self._marks[path] = now
                yield path, before

    def _has_committed(self, changed: dict[str, Mark], upper: str | None) -> bool:
        for git_dir in self._git_dirs:
            log = f"{git_dir}/logs/HEAD"
            if log in changed:
                before, now = changed[log], self._marks[log]
                start = max(before[2] if before else 0, (now[2] if now else 0) - _LOG_TAIL)
                if re.search(_NEW_COMMIT, Host().read(self._current(log, upper), _LOG_TAIL, start)):
                    return True
                if before and now and now[2] > before[2]:
                    continue
            elif self._marks.get(log):
                continue
            if f"{git_dir}/COMMIT_EDITMSG" in changed:  # There is no reflog, or gc has cut it.
                return True
        return False

    def _tag_names(self, upper: str | None) -> set[str]:
        found: set[str] = set()
        for common in self._common_dirs:
            top = self._current(f"{common}/refs/tags", upper)
            if os.path.realpath(top) != top:
                continue
            pending = [""]
            for directory in pending:
                names = Host().names(top + directory, _MAX_TAGS - len(found))
                below = [f"{directory}/{name}" for name in names]
                found.update(common + name for name in below)
                if len(pending) < 64:
                    pending += [name for name in below if os.path.isdir(top + name)][:64]
        return found

    def _damage(self, changed: dict[str, Mark], upper: str | None) -> Iterator[str]:
        """Hidden files that the index now has as empty or gone."""
        all_hidden = self._planned.hidden
        for repository in dict.fromkeys(each.repository for each in all_hidden):
            if f"{repository.git_dir}/index" not in changed:
                continue
            hidden = [each for each in all_hidden if each.repository == repository]
            git_dir = self._current(repository.git_dir, upper)
            index = git_index.Index(Host(), git_dir, repository.hash_name)
            entries = index.at_or_below([each.name for each in hidden])
            for each in hidden:
                how = _loss(each, entries[each.name])
                if how and each.path not in self._said:
                    self._said.add(each.path)
                    yield (
                        f"git now records {each.path} as {how}, but it is only hidden from the "
                        "jail; check the index and any new commit before you push"
                    )


def _loss(hidden: Hidden, entries: list[git_index.IndexEntry]) -> str | None:
    empty = git_index.blob_id(b"", hidden.repository.hash_name)
    before = {entry.name: entry.object_id for entry in hidden.entries}
    now = {entry.name: entry for entry in entries}
    if before.keys() - now.keys():
        return "deleted"
    compared = (entry for entry in now.values() if not entry.is_skipped)
    if any(entry.object_id == empty != before.get(entry.name) for entry in compared):
        return "empty"
    if any(now[entry.name].mode != entry.mode for entry in hidden.entries):
        return "having another mode"
    return None


def _advice(hidden: Hidden) -> str:
    top, name = shlex.quote(hidden.repository.work_tree or "."), shlex.quote(hidden.name)
    return (
        f"git tracks {hidden.path}, which is hidden, so it cannot add, stash or reset it; to have "
        f"git pass over it, run: git -C {top} ls-files -z -- {name} "
        f"| git -C {top} update-index -z --skip-worktree --stdin"
    )
