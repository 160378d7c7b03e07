"""Git: commits work, while everything that makes the host's git run a program stays read-only."""

import os
import shlex
from typing import NamedTuple

from jail.features.git import storage as git_state
from jail.features.git.plan import config as git_config
from jail.features.git.plan.config import Reader
from jail.features.git.plan.index import Index
from jail.features.git.plan.repositories import Repository, Search, git_dir_of, pointer
from jail.plan import grants, untrusted
from jail.plan.draft import Draft
from jail.plan.host import Account, Resolved
from jail.plan.plan import Plan
from jail.plan.planner import Planner
from jail.plan.rules import Access, Rank, ancestors, within
from jail.protocol.spec import Renames, Spec


class Found(NamedTuple):
    """What planning has learnt about git."""

    reader: Reader
    repositories: list[Repository]
    indexes: dict[str, Index]
    git_dirs: list[str]  # Those that the jail writes on the host.
    gitlinks: list[str]
    can_write: bool
    executed: tuple[str, ...] = ()  # Staged paths that the host's git would run.


class PlannedGit(NamedTuple):
    """What the owner needs of that."""

    repositories: tuple[Repository, ...]  # Those whose settings were gone through.
    git_dirs: tuple[str, ...]
    gitlinks: tuple[str, ...]  # Where their indexes expect more, present or not.
    configs: tuple[str, ...]  # Protected, but the owner saves harmless edits to them.
    executed: tuple[str, ...]
    outer_repository: str | None


class GitPlanner(Planner):
    def add_grants(self) -> None:
        self._found = _add(self.draft, self.draft.profile.workspace_mode, self.draft.account)
        self.draft.facts.add(self._found)

    def adjust_spec(self, spec: Spec) -> Spec:
        self._configs = _editable_configs(self.draft, self._found)
        return spec.with_syscalls(renames=Renames.GIT.value) if self._configs else spec

    def conclude(self, plan: Plan) -> None:
        found = self._found
        outer = _enclosing_repository(self.draft) if plan.profile.has_host_workspace else None
        lists = tuple(found.repositories), tuple(found.git_dirs), tuple(found.gitlinks)
        plan.facts.add(PlannedGit(*lists, self._configs, found.executed, outer))


def _add(draft: Draft, mode: str, account: Account) -> Found:
    reader = Reader(draft)
    if mode not in ("none", "scratch"):
        _grant_linked(draft, reader, mode, account)
    writable = (rule.path for rule in draft.rules if rule.access == Access.WRITE and rule.is_dir)
    trees = list(dict.fromkeys(writable))
    if not trees:
        return Found(reader, [], {}, [], [], can_write=False)
    from jail.features.git.plan.protection import Protection

    # The user's other shells may lack the variables that choose different files.
    outer = [git_config.system_file(reader.program), *git_config.default_global_files(draft.host)]
    outer += git_config.outer_files(draft.host, reader.program)
    search = Search(draft, reader, trees)
    search.run(also_load=outer)
    protection = Protection(draft, reader, trees, is_staged=mode == "stage")
    protection.add_outer(outer, search.repositories[:1])
    for repository in search.repositories:
        protection.add(repository)
        _remember_pointer(draft, reader, repository)
    if others := search.repositories[1:]:
        protection.add_outer(outer, others)
    for container in search.crowded:
        protection.protect(container)
    _warn_of_gaps(draft, reader, search.left_out + protection.left_out)

    if mode == "stage":
        trees = [tree for tree in trees if not within(tree, draft.workspace)]
    common_dirs = dict.fromkeys(repository.common_dir for repository in search.repositories)
    git_dirs = [path for path in common_dirs if any(within(path, tree) for tree in trees)]
    executed = tuple(dict.fromkeys(protection.executed))
    return Found(
        reader, search.repositories, search.indexes, git_dirs, search.gitlinks, True, executed
    )


def _editable_configs(draft: Draft, found: Found) -> tuple[str, ...]:
    """The configs that only git's own safeguard makes read-only. They may get harmless edits."""
    rules = [rule for rule in draft.rules if rule.access != Access.PIN]
    guarded = {r.path for r in rules if r.access == Access.PROTECT and r.rank == Rank.SAFEGUARD}
    named = {rule.path for rule in rules if rule.rank > Rank.SAFEGUARD}
    files = (file for repository in found.repositories for file in repository.config_files)
    return tuple(sorted(guarded.intersection(files) - named))


def _warn_of_gaps(draft: Draft, reader: Reader, left_out: list[str]) -> None:
    if reader.program:
        left_out = left_out + reader.unread
    elif reader.unread and any(_has_git(draft, entry) for entry in draft.host.search_path()):
        draft.warnings.append(
            "a jail could have written every git on PATH, so jail did not ask one for its "
            "settings; the scripts that they name are not protected"
        )
    if left_out:
        draft.warnings.append(
            f"jail's search for what the host's git runs reached its bound at {left_out[0]}; "
            "what lies beyond is not protected"
        )


def _has_git(draft: Draft, directory: str) -> bool:
    return draft.host.resolve(f"{directory}/git").is_program


def _grant_linked(draft: Draft, reader: Reader, mode: str, account: Account) -> None:
    """Grant the repository that the workspace's `.git` file names, if the user tied them."""
    dot_git = f"{draft.workspace}/.git"
    named = git_dir_of(draft, draft.workspace)
    if named is None or draft.host.resolve(dot_git).is_dir:
        return
    access = Access.WRITE if mode == "write" else Access.READ
    is_granted = any(
        rule.access in (Access.WRITE, access)
        and rule.rank > Rank.SYSTEM
        and within(named.path, rule.path)
        for rule in draft.rules_in_place
    )
    if is_granted:
        return
    common = draft.host.resolve(_common_dir(named.path))
    back = _way_back(draft, reader, dot_git, named)
    if back is None or grants.exposure(draft, common, account, access):
        draft.warnings.append(
            f"{dot_git} names {named.path}, which does not point back: not granted"
        )
    elif not _is_users_doing(draft, dot_git, named.path, back):
        draft.warnings.append(
            f"{dot_git} names {named.path}, but jails could have written both ends of that: not "
            f"granted; if you made this checkout, add --{access} {shlex.quote(common.path)}"
        )
    else:
        _note_pointer(draft, dot_git, named.path)
        draft.grant(common, access, "the repository of this worktree", Rank.SYSTEM)
        if access == Access.WRITE:
            draft.tainted.append(common.path)


def _common_dir(git_dir: str) -> str:
    """From the path alone, as a `commondir` file could lead anywhere."""
    container = os.path.dirname(git_dir)
    return os.path.dirname(container) if os.path.basename(container) == "worktrees" else git_dir


def _way_back(draft: Draft, reader: Reader, dot_git: str, named: Resolved) -> str | None:
    """The file in which the git directory names `dot_git` in turn, through no jail's link."""
    host, common = draft.host, _common_dir(named.path)
    if common != named.path:
        file = f"{named.path}/gitdir"
        back = pointer(draft, file)
    else:  # A submodule.
        file = f"{named.path}/config"
        reader.load([file])
        trees = [setting.value for setting in reader.own(file) if setting.key == "core.worktree"]
        back = host.resolve(os.path.join(named.path, *trees[-1:], ".git"))
    is_direct = not any(map(draft.planted_link, (named, back, host.resolve(file))))
    is_repository = host.resolve(f"{common}/objects").is_dir
    return file if back.path == dot_git and is_direct and is_repository else None


def _is_users_doing(draft: Draft, dot_git: str, git_dir: str, back: str) -> bool:
    """Whether no jail has yet had one of the two files, now or when jail first saw them."""
    record = untrusted.Record(draft.host)
    return (
        record.tree_of(dot_git) is None
        or record.tree_of(back) is None
        or draft.host.exists(git_state.pointer_note(draft.host, dot_git, git_dir))
    )


def _note_pointer(draft: Draft, dot_git: str, git_dir: str) -> None:
    """Have the owner note that the user, and no jail, tied this `.git` file to this directory."""
    draft.notes.append(git_state.pointer_note(draft.host, dot_git, git_dir))


def _remember_pointer(draft: Draft, reader: Reader, repository: Repository) -> None:
    """This jail is about to get a submodule or worktree, which may later be a workspace itself."""
    work_tree = repository.work_tree
    if work_tree is None or not draft.host.resolve(dot_git := f"{work_tree}/.git").is_file:
        return
    named = git_dir_of(draft, work_tree)
    back = _way_back(draft, reader, dot_git, named) if named else None
    if back and _is_users_doing(draft, dot_git, repository.git_dir, back):
        _note_pointer(draft, dot_git, repository.git_dir)


def _enclosing_repository(draft: Draft) -> str | None:
    if draft.host.resolve(f"{draft.workspace}/.git").mode:
        return None
    above = ancestors(draft.workspace)
    return next((path for path in above if draft.host.resolve(f"{path}/.git").mode), None)
