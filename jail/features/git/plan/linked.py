"""A workspace that is a linked worktree or a submodule, whose repository lies outside it."""

import os
import shlex

from jail.features.git.plan.config_files import Reader
from jail.features.git.storage import layout, notes
from jail.plan import grants, untrusted
from jail.plan.draft import Draft
from jail.plan.host import Account, Resolved
from jail.plan.rules import Access, Rank, within
from jail.policy.executed import SETTINGS_FILES


def pointer(draft: Draft, file: str, prefix: bytes = b"") -> Resolved:
    """Where a `.git` or `gitdir` file leads."""
    text = draft.host.read(file, 8192).removeprefix(prefix).rstrip(b"\r\n").partition(b"\0")[0]
    return draft.host.resolve(os.path.join(os.path.dirname(file), os.fsdecode(text)))


def git_dir_of(draft: Draft, work_tree: str) -> Resolved | None:
    found = draft.host.resolve(dot_git := f"{work_tree}/.git")
    if found.is_dir:
        return found
    if draft.host.read(dot_git, 8) == b"gitdir: ":
        return pointer(draft, dot_git, b"gitdir: ")
    return None


def grant(draft: Draft, reader: Reader, mode: str, account: Account) -> str | None:
    """Grant the repository that the workspace's `.git` file names, if the user tied them.

    Returns it if the grant is to write, which only its private repository may take.
    """
    dot_git = f"{draft.workspace}/.git"
    named = git_dir_of(draft, draft.workspace)
    if named is None or draft.host.resolve(dot_git).is_dir:
        return None
    access = Access.READ if mode == "read" else Access.WRITE
    is_granted = any(
        rule.access in (Access.WRITE, access)
        and rule.rank > Rank.SYSTEM
        and within(named.path, rule.path)
        for rule in draft.rules_in_place
    )
    if is_granted:
        return None
    common = draft.host.resolve(layout.common_dir_of(named.path))
    back = _way_back(draft, reader, dot_git, named)
    is_repository = draft.host.resolve(f"{common.path}/objects").is_dir
    fix = f"if you made this checkout, add --{access} {shlex.quote(common.path)}"
    if not is_repository or grants.exposure(draft, common, account, access):
        draft.warnings.append(
            f"{dot_git} names {named.path}, which does not point back: not granted"
        )
    elif back is None:  # As after `git clone --separate-git-dir`.
        draft.warnings.append(
            f"{dot_git} names {named.path}, which does not point back: not granted; {fix}"
        )
    elif not _is_users_doing(draft, dot_git, named.path, back):
        draft.warnings.append(
            f"{dot_git} names {named.path}, but jails could have written both ends of that: not "
            f"granted; {fix}"
        )
    else:
        _note_pointer(draft, dot_git, named.path)
        if access == Access.WRITE and within(draft.workspace, common.path):
            access = Access.READ
            warn_of_nesting(draft, draft.workspace, common.path)
        draft.grant(common, access, "the repository of this worktree", Rank.SYSTEM)
        if access == Access.WRITE:
            draft.tainted.append(common.path)
            return common.path
    return None


def warn_of_nesting(draft: Draft, work_tree: str, common: str) -> None:
    """A private repository would cover that work tree, so there can be none."""
    beside = f"{common.removesuffix('/.git')}-{os.path.basename(work_tree)}"
    move = shlex.join(["git", "-C", common, "worktree", "move", work_tree, beside])
    draft.warnings.append(
        f"{work_tree} lies inside its repository, so git cannot commit there; run `{move}`"
    )


def _way_back(draft: Draft, reader: Reader, dot_git: str, named: Resolved) -> str | None:
    """The file in which the git directory names `dot_git` in turn, through no jail's link."""
    host, common = draft.host, layout.common_dir_of(named.path)
    if common != named.path:
        file = f"{named.path}/gitdir"
        back = pointer(draft, file)
    else:  # A submodule.
        reader.load(files := [f"{named.path}/{name}" for name in SETTINGS_FILES])
        naming = [s for each in files for s in reader.own(each) if s.key == "core.worktree"]
        if not naming:
            return None
        file = naming[-1].file
        back = host.resolve(os.path.join(named.path, naming[-1].value, ".git"))
    is_direct = not any(map(draft.planted_link, (named, back, host.resolve(file))))
    is_repository = host.resolve(f"{common}/objects").is_dir
    return file if back.path == dot_git and is_direct and is_repository else None


def _is_users_doing(draft: Draft, dot_git: str, git_dir: str, back: str) -> bool:
    """Whether no jail has yet had one of the two files, now or when jail first saw them."""
    record = untrusted.Record(draft.host)
    return (
        record.tree_of(dot_git) is None
        or record.tree_of(back) is None
        or draft.host.exists(notes.pointer_note(draft.host, dot_git, git_dir))
    )


def _note_pointer(draft: Draft, dot_git: str, git_dir: str) -> None:
    """Have the owner note that the user, and no jail, tied this `.git` file to this directory."""
    draft.notes.append(notes.pointer_note(draft.host, dot_git, git_dir))


def remember(draft: Draft, reader: Reader, work_tree: str) -> None:
    """This jail is about to get a submodule or worktree, which may later be a workspace itself."""
    if not draft.host.resolve(dot_git := f"{work_tree}/.git").is_file:
        return
    named = git_dir_of(draft, work_tree)
    back = _way_back(draft, reader, dot_git, named) if named else None
    if named and back and _is_users_doing(draft, dot_git, named.path, back):
        _note_pointer(draft, dot_git, named.path)
