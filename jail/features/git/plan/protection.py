"""The work-tree files that git's settings make the host run. They stay read-only."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from jail.features.git.plan import config_files, executing, scripts
from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.storage import layout
from jail.features.git.storage.settings import generic
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, within

WHY_START = "the host's git runs"
WHY = f"{WHY_START} what it says"
_HOOKS = """
applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive
post-receive post-update reference-transaction push-to-checkout pre-auto-gc post-rewrite
sendemail-validate fsmonitor-watchman p4-changelist p4-prepare-changelist p4-post-changelist
p4-pre-submit post-index-change
"""
_VARIABLES = """
GIT_EDITOR GIT_SEQUENCE_EDITOR GIT_PAGER GIT_SSH GIT_SSH_COMMAND GIT_ASKPASS GIT_EXTERNAL_DIFF
GIT_PROXY_COMMAND
"""
_MAX_HOOKS = 64
_MAX_COMPONENTS = 60_000  # Of all the paths that settings name.
_MAX_TEXT = 1 << 20  # Of all their command lines.


class Repository(NamedTuple):
    git_dir: str
    common_dir: str  # Differs from `git_dir` in a linked worktree.
    work_tree: str | None

    @property
    def config_files(self) -> list[str]:
        return [f"{self.common_dir}/config", f"{self.git_dir}/config.worktree"]


class Protection:
    def __init__(self, draft: Draft, reader: Reader, trees: list[str], *, is_staged: bool) -> None:
        self._draft, self._reader, self._trees, self._is_staged = draft, reader, trees, is_staged
        self._done: set[str] = set()
        self._components_left, self._text_left = _MAX_COMPONENTS, _MAX_TEXT
        self.left_out: list[str] = []  # Files whose settings passed a bound.
        self.executed: list[str] = []  # Staged paths that the host's git would run.
        self.hook_directories: list[str] = []  # In the writable trees. These are held.
        entries = (draft.host.variable("PATH") or "").split(":")
        self._search_path = [
            entry
            for entry in entries
            if not entry.startswith("/") or self._is_writable(draft.host.resolve(entry).path)
        ]

    def _is_writable(self, path: str) -> bool:
        return any(within(path, tree) for tree in self._trees)

    def protect(self, path: str, why: str = WHY) -> None:
        draft, found = self._draft, self._draft.host.resolve(path)
        names = [found.path, *(link for link, _ in found.links)]
        if path in self._done:
            return
        self._done.add(path)
        if self._is_staged:  # Nothing reaches the host unreviewed, so these are flagged instead.
            staged = [name for name in names if within(name, draft.workspace)]
            self.executed += (os.path.relpath(name, draft.workspace) for name in staged)
            if found.path in staged:
                return
        if any(map(self._is_writable, names)) and ".git" not in found.path.split("/"):
            draft.restrict(path, Access.PROTECT, why, Rank.SAFEGUARD)

    def add_outer(self, files: list[str], repositories: list[Repository]) -> None:
        """The system and global settings, which apply in every repository."""
        host = self._draft.host
        given = config_files.from_variables(host)
        files = files + [self._reader.included(s) for s in given if s.is_include]
        for file in files:
            self.protect(file)
        settings = [s for s in self._reader.settings(files) + given if executing.executes(s)]
        lines = {name: host.variable(name) for name in _VARIABLES.split()}
        # Paths that are absolute count even where there is no repository yet.
        for repository in repositories or [Repository("/", "/", "/")]:
            self._add_settings(settings, repository)
            for name, line in lines.items():
                if line:
                    self._add_command(line, Setting(name, line, ""), repository)

    def add(self, repository: Repository) -> None:
        if repository.work_tree is None:  # A bare one gets no private copy.
            for name in (*layout.OBEYED, "worktrees"):
                if self._draft.host.resolve(path := f"{repository.git_dir}/{name}").mode:
                    self.protect(path)
        elif self._draft.host.resolve(hooks := f"{repository.common_dir}/hooks").links:
            self._hold(hooks, WHY, repository)
        self._add_hooks(f"{repository.common_dir}/hooks", WHY)
        self._add_settings(self._reader.settings(repository.config_files), repository)

    def _hold(self, directory: str, why: str, repository: Repository) -> None:
        found = self._draft.host.resolve(directory)
        if found.path in (*self._trees, repository.work_tree) or within(
            found.path, repository.common_dir
        ):
            return  # `_add_hooks` protects the former's hooks by name, and the latter is private.
        if self._is_staged or found.links or not self._is_writable(found.path):
            self.protect(directory, why)
        else:
            self.hook_directories.append(found.path)

    def _add_settings(self, settings: Iterable[Setting], repository: Repository) -> None:
        for setting in settings:
            if setting.is_include:
                path = self._reader.included(setting)
                if self._can_afford(path, setting):
                    self.protect(path, _why(setting))
            elif executing.names_directory(setting) and setting.value:
                # The hooks of a push run in the git directory, and the others in the work tree.
                path = self._reader.path(setting.value, repository.work_tree or repository.git_dir)
                if self._can_afford(path, setting):
                    self._hold(path, _why(setting), repository)
                    self._add_hooks(path, _why(setting))
            elif line := executing.command_line(setting):
                self._add_command(line, setting, repository)

    def _add_hooks(self, directory: str, why: str) -> None:
        """A hook is often a link into the work tree, and hooks can lie at the top of one."""
        host = self._draft.host
        names = host.names(directory, _MAX_HOOKS)
        is_top = host.resolve(directory).path in self._trees and not directory.endswith("hooks")
        if is_top:
            names = _HOOKS.split()
        elif len(names) == _MAX_HOOKS:
            names += _HOOKS.split()
        for path in (f"{directory}/{name}" for name in names if not name.endswith(".sample")):
            found = host.resolve(path)
            if is_top or (found.links and not within(found.path, host.resolve(directory).path)):
                self.protect(path if is_top or self._is_staged else found.path, why)

    def _add_command(self, line: str, setting: Setting, repository: Repository) -> None:
        self._text_left -= len(line)
        if len(line) > scripts.MAX_LENGTH or self._text_left < 0:
            self.left_out.append(setting.file or setting.key)
            return
        host, start = self._draft.host, repository.work_tree or repository.git_dir
        variables = {
            "PWD": start,
            "HOME": host.home,
            "GIT_DIR": repository.git_dir,
            "GIT_COMMON_DIR": repository.common_dir,
            "GIT_WORK_TREE": start,
            "GIT_PREFIX": "",
        }
        search_path = [os.path.join(start, entry) for entry in self._search_path]
        whole = self._reader.path(line, start)  # Git runs some values as one path, spaces and all.
        candidates = [*scripts.named(line, variables, search_path)]
        for path, is_code in dict.fromkeys([*candidates, scripts.Named(whole, False)]):
            if not self._can_afford(path, setting):
                return
            if is_code or host.resolve(path).is_file:
                self.protect(path, _why(setting))

    def _can_afford(self, path: str, setting: Setting) -> bool:
        self._components_left -= path.count("/")
        if self._components_left < 0:
            self.left_out.append(setting.file or setting.key)
        return self._components_left >= 0


def _why(setting: Setting) -> str:
    """A subsection can be a URL with a password, so it is left out."""
    return f"{WHY_START} it, through {generic(setting.key)}"
