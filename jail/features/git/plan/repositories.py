"""Finding the repositories whose settings can lead into a tree that the jail writes."""

import collections
import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jail.features.git import storage as git_state
from jail.features.git.plan import index as git_index
from jail.features.git.plan.config import Reader
from jail.features.git.plan.index import Index
from jail.plan.draft import Draft
from jail.plan.host import Resolved
from jail.plan.machine import Machine
from jail.plan.rules import ancestors, within

PROTECTED = ("config", "config.worktree", "hooks", "commondir", "gitdir")
MAX_REPOSITORIES = 128
_MAX_NESTED = 64
_MAX_CANDIDATES = 2048
_SEARCHED_DIRECTORIES, _SEARCHED_NAMES = 64, 256
_NOT_SEARCHED = (".git", "node_modules", "__pycache__", ".venv")


class Repository(NamedTuple):
    git_dir: str
    common_dir: str  # Differs from `git_dir` in a linked worktree.
    work_tree: str | None
    hash_name: str = "sha1"

    @property
    def config_files(self) -> list[str]:
        return [f"{self.common_dir}/config", f"{self.git_dir}/config.worktree"]


def pointer(draft: Draft, file: str, prefix: bytes = b"") -> Resolved:
    """Where a `.git`, `gitdir` or `commondir` file leads."""
    text = draft.host.read(file, 8192).removeprefix(prefix).rstrip(b"\r\n").partition(b"\0")[0]
    return draft.host.resolve(os.path.join(os.path.dirname(file), os.fsdecode(text)))


def git_dir_of(draft: Draft, work_tree: str) -> Resolved | None:
    found = draft.host.resolve(dot_git := f"{work_tree}/.git")
    if found.is_dir:
        return found
    if draft.host.read(dot_git, 8) == b"gitdir: ":
        return pointer(draft, dot_git, b"gitdir: ")
    return None


class Search:
    """Looks in the order of how surely the host's git will go there, so decoys come last."""

    def __init__(self, draft: Draft, reader: Reader, trees: list[str]) -> None:
        self._draft, self._reader, self._trees = draft, reader, trees
        self._tried: set[str] = set()
        self._index_bytes_left = 2 * git_index.MAX_SIZE
        self.repositories: list[Repository] = []
        self.indexes: dict[str, Index] = {}  # By git directory.
        self.gitlinks: list[str] = []
        self.crowded: list[str] = []  # Directories with too many git directories to go through.
        self.left_out: list[str] = []  # Where a bound ended the search.

    def run(self, also_load: list[str]) -> None:
        """`also_load` are more files for the first git process to parse."""
        tops = [self._draft.workspace, *self._trees]
        above = [directory for top in tops for directory in ancestors(top)]
        self._add(self._in([*tops, *above]), also_load)
        if self._trees:
            remembered = git_state.repositories(self._draft.host, self._draft.workspace)
            self._add(self._in(filter(self._is_writable, [*remembered, *self._listed()])), [])

    def _is_writable(self, path: str) -> bool:
        return any(within(path, tree) for tree in self._trees)

    def _add(self, found: Iterable[Repository], also_load: list[str]) -> None:
        """Add `found`, then their worktrees and submodules, a level at a time."""
        level = self._admitted(found)
        self._reader.load([*also_load, *(file for each in level for file in each.config_files)])
        while level:
            level = [self._with_hash(repository) for repository in level]
            self.repositories += level
            level = self._admitted(itertools.chain.from_iterable(map(self._reached_from, level)))
            self._reader.load(file for each in level for file in each.config_files)

    def _admitted(self, found: Iterable[Repository]) -> list[Repository]:
        known = {(each.git_dir, each.work_tree) for each in self.repositories}
        admitted = []
        for repository in found:
            if (key := (repository.git_dir, repository.work_tree)) in known:
                continue
            if repository.work_tree is None and repository.git_dir in dict(known):
                continue
            if len(known) >= MAX_REPOSITORIES:
                self.left_out.append(repository.work_tree or repository.git_dir)
                break
            known.add(key)
            admitted.append(repository)
        return admitted

    def _with_hash(self, repository: Repository) -> Repository:
        settings = self._reader.own(repository.config_files[0])
        if any((s.key, s.value) == ("extensions.objectformat", "sha256") for s in settings):
            return repository._replace(hash_name="sha256")
        return repository

    def _in(self, directories: Iterable[str]) -> Iterator[Repository]:
        """The repository at each of `directories`, if it has one."""
        host = self._draft.host
        for directory in directories:
            if directory in self._tried:
                continue
            if len(self._tried) >= _MAX_CANDIDATES:
                self.left_out.append(directory)
                return
            self._tried.add(directory)
            if git_dir := git_dir_of(self._draft, directory):
                yield self._repository(git_dir.path, host.resolve(directory).path)
            elif self._is_writable(directory) and self._is_bare(directory):
                yield self._repository(host.resolve(directory).path, None)

    def _is_bare(self, directory: str) -> bool:
        host = self._draft.host
        if not host.resolve(f"{directory}/HEAD").is_file:
            return False
        return any(host.resolve(f"{directory}/{name}").mode for name in ("objects", "commondir"))

    def _repository(self, git_dir: str, work_tree: str | None) -> Repository:
        return Repository(git_dir, pointer(self._draft, f"{git_dir}/commondir").path, work_tree)

    def _reached_from(self, repository: Repository) -> Iterator[Repository]:
        named = [path for path in self._named_by(repository) if self._is_writable(path)]
        yield from self._in(named)
        if self._is_writable(repository.common_dir) or repository.work_tree in self._trees:
            for git_dir in self._nested(repository):
                yield self._repository(git_dir, None)

    def _named_by(self, repository: Repository) -> Iterator[str]:
        """Directories that its settings and its index name as holding a repository."""
        host, git_dir, work_tree = self._draft.host, repository.git_dir, repository.work_tree
        if host.resolve(f"{git_dir}/gitdir").is_file:
            yield os.path.dirname(pointer(self._draft, f"{git_dir}/gitdir").path)
        for setting in self._reader.settings(repository.config_files):
            if setting.key == "core.worktree":
                yield os.path.normpath(os.path.join(git_dir, setting.value))
            elif setting.key.startswith("remote.") and setting.key.endswith("url"):
                url = setting.value.removeprefix("file://")
                if ":" not in url:  # A push runs the hooks of a local remote.
                    yield os.path.normpath(self._reader.path(url, work_tree or git_dir))
        if work_tree and (index := self._index(repository)):
            for name in itertools.islice(index.gitlinks(), _MAX_CANDIDATES + 1):
                self.gitlinks.append(path := os.path.normpath(f"{work_tree}/{name}"))
                yield path

    def _index(self, repository: Repository) -> Index | None:
        top = repository.work_tree or ""
        if not any(within(tree, top) or within(top, tree) for tree in self._trees):
            return None
        limit = max(min(self._index_bytes_left, git_index.MAX_SIZE), 0)
        index = Index(self._draft.host, repository.git_dir, repository.hash_name, limit)
        self._index_bytes_left -= index.size
        if not index.is_whole:
            self.left_out.append(f"{repository.git_dir}/index")
        self.indexes[repository.git_dir] = index
        return index

    def _nested(self, repository: Repository) -> list[str]:
        """The git directories of its worktrees and submodules."""
        host, found = self._draft.host, list[str]()
        containers = [f"{repository.common_dir}/worktrees"]
        containers += sorted({f"{repository.git_dir}/modules", f"{repository.common_dir}/modules"})
        pending = [path for path in containers if path not in self._tried]
        self._tried.update(pending)
        for directory in pending:
            for name in host.names(directory, 2 * _MAX_NESTED):
                path = f"{directory}/{name}"
                if any(host.resolve(f"{path}/{part}").is_file for part in ("HEAD", *PROTECTED)):
                    found.append(path)
                else:  # A submodule's name can have slashes.
                    pending.append(path)
            if len(found) > _MAX_NESTED or len(pending) > 2 * _MAX_NESTED:
                self.crowded += containers
                return []
        return found

    def _listed(self) -> Iterator[str]:
        """Those of the directories nearest the top of the writable trees that look like one."""
        machine, pending = self._draft.host.machine, collections.deque(self._trees)
        for _ in range(_SEARCHED_DIRECTORIES):
            if not pending:
                return
            directory = pending.popleft()
            if not machine.access(directory, os.R_OK | os.X_OK):
                continue  # Or another user's data directory would be hidden as barred.
            self._draft.host.names(directory, 0)  # So that a new entry makes the plan stale.
            if any(machine.lexists(f"{directory}/{name}") for name in (".git", "HEAD")):
                yield directory
            pending += _subdirectories(machine, directory)


def _subdirectories(machine: Machine, directory: str) -> list[str]:
    try:
        with contextlib.closing(machine.entries(directory)) as entries:
            names = [name for name, is_dir in itertools.islice(entries, _SEARCHED_NAMES) if is_dir]
    except OSError:
        return []
    return sorted(f"{directory}/{name}" for name in names if name not in _NOT_SEARCHED)
