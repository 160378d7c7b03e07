"""The files of a merge, rebase, cherry-pick, `am` or bisection that is under way.

The jail's cross only if each is a known one, and says nothing that would make git run a program.
"""

import contextlib
import os
import re
from collections.abc import Iterator

from jail.features.git.storage import refs, setup, stash_exchange
from jail.features.git.storage.checkout import HOST_SIDE, JAIL_SIDE, Checkout
from jail.features.git.storage.covered_commits import CoveredCommits, Tip
from jail.features.git.storage.merging import Merge, Ways
from jail.features.git.storage.refs import OBJECT_ID
from jail.features.git.storage.running import GitError
from jail.linux.tree import Tree

Files = dict[str, bytes]
_FILES = """
MERGE_HEAD MERGE_MSG MERGE_MODE MERGE_AUTOSTASH SQUASH_MSG BISECT_START BISECT_LOG BISECT_NAMES
BISECT_TERMS BISECT_EXPECTED_REV
"""
DIRECTORIES = ("rebase-merge", "rebase-apply", "sequencer")
NAMES = (*_FILES.split(), *DIRECTORIES)
_MOST_FILES, _MOST_BYTES = 4096, 16 << 20
_TEXT = r"[\s\S]*"
_IDS = rf"({OBJECT_ID}( {OBJECT_ID})?(\n|\Z))*"
_STRATEGY = "(ort|recursive|resolve|octopus|ours|subtree)"
_STEPS = "pick|p|reword|r|edit|e|squash|s|fixup|f|drop|d|revert|label|l|reset|t|merge|m"
_TODO = rf"((({_STEPS}) [^\n]*|break|b|noop|update-ref refs/heads/\S+ ?|#[^\n]*|)\n)*"
_SWITCHES = """
interactive quiet verbose signoff drop_redundant_commits keep_redundant_commits cdate_is_adate
ignore_date no-reschedule-failed-exec reschedule-failed-exec dropped rebasing applying keep
messageid scissors quoted-cr sign threeway utf8 rerere-autoupdate allow_rerere_autoupdate
end msgnum next last
"""
_MESSAGES = """
MERGE_MSG SQUASH_MSG BISECT_LOG message message-squash message-fixup current-fixups patch done
author-script git-rebase-todo.backup final-commit info msg
"""
_OBJECTS = """
MERGE_HEAD MERGE_AUTOSTASH BISECT_EXPECTED_REV onto orig-head amend stopped-sha autostash
squash-onto rewritten rewritten-list rewritten-pending head abort-safety original-commit
"""
# What each file may hold, by its last name.
_CONTENT = {
    **dict.fromkeys([*_SWITCHES.split(), "MERGE_MODE"], r"[\w-]*\n?"),
    **dict.fromkeys(_MESSAGES.split(), _TEXT),
    **dict.fromkeys(_OBJECTS.split(), _IDS + r"\n?"),
    **dict.fromkeys(("git-rebase-todo", "todo"), _TODO),
    **dict.fromkeys(("apply-opt", "BISECT_NAMES"), r"\s*"),
    "head-name": r"(refs/heads/\S+|detached HEAD)\n?",
    "strategy": rf"{_STRATEGY}\n?",
    "strategy_opts": r"[\w\s\"'=-]*",
    "gpg_sign_opt": r"-S\w*\n?",
    "update-refs": rf"(refs/heads/\S+\n{OBJECT_ID}\n{OBJECT_ID}\n)*",
    "refs-to-delete": r"(refs/rewritten/\S+\n)*",
    "opts": rf"(\[options\]\n|\t[a-z-]+ = (true|false|\d+|{_STRATEGY})\n)*",
    "BISECT_START": r"\w[\w./-]*\n?",
    "BISECT_TERMS": r"(\w+\n)*",
}


def exchange(checkout: Checkout, ways: Ways) -> None:
    def watched(side: Tree) -> Iterator[str]:
        yield from NAMES
        for name in DIRECTORIES:
            if os.path.lexists(f"{side.top}/{name}"):
                checkout.directories.append(f"{side.top}/{name}")
                yield from (path for path, _ in side.walk(name))

    if not checkout.work_tree or not (marks := checkout.marks("operation", watched, ways)):
        return
    place, then = checkout.place, checkout.past.get("operation", [{}, {}])
    host, jail = read(place.host), read(place.private)
    merge = Merge(then[0], _as_one(host), then[1], _as_one(jail), ways)
    if merge.outward and (why := _admit(checkout, jail)):
        write(place.host, {})  # What the host has of it is out of date.
        if place.setup.is_staged:  # The stage must stay, since no other jail has it.
            why += ", with --resume"
            merge.postpone("all")
            merge.waiting.append("all")
        merge.note_sent("all", None)
        checkout.repository.tell(why)
    elif merge.outward:
        write(place.host, jail)
        merge.note_sent("all", merge.jail.get("all"))
    elif merge.clashes and jail and place.setup.is_staged:  # It waits for the user's to end.
        merge.postpone("all")
        merge.waiting.append("all")
    elif (merge.inward or merge.clashes) and ways.inward:
        if jail and (merge.clashes or then[HOST_SIDE] != then[JAIL_SIDE]):  # The host never had it.
            _give_up(checkout, jail, host, ways)
        write(place.private, host)
        merge.note_received("all", merge.host.get("all"))
    checkout.remember(
        operation_marks=["", ""] if merge.outward or merge.inward or merge.clashes else marks,
        operation=[merge.host_next, merge.jail_next],
        operation_waiting=min(jail or host).partition("/")[0] if merge.waiting else None,
    )


def _admit(checkout: Checkout, files: Files) -> str | None:
    """Give the host the commits that these name. Returns why the files may not follow."""
    if path := objection(files):
        return f"git's {path} could run a program, so finish or abort that work in a jail"
    named = objects(files)
    try:
        checkout.repository.bring(named)
    except GitError:  # It may name a commit that is long gone. The others must be on record.
        checkout.repository.history.note_commits(host := checkout.git[HOST_SIDE], named)
        named.difference_update(host.missing(named))
    commits = CoveredCommits(checkout)
    for path in commits.find({commit: Tip(commit) for commit in named}).values():
        return f"a merge or rebase would add jail's copy of {path}, so abort it in a jail"
    # Git would not have begun it with that edit in sight. Its `--abort` is a hard reset.
    is_rebase = any(path.startswith(("rebase-merge/", "rebase-apply/rebasing")) for path in files)
    for path in commits.edited() if is_rebase else ():
        return f"a rebase could overwrite your edits to {path}, so finish or abort it in a jail"
    return None


def _give_up(checkout: Checkout, jails: Files, hosts: Files, ways: Ways) -> None:
    """As `git rebase --quit` does, it makes a stash of the edits that git had put away."""
    main, told = checkout.repository.checkouts[0], "a command's merge or rebase gives way to yours"
    for commit in _autostashes(jails) - _autostashes(hosts):
        with contextlib.suppress(GitError):  # A command can write any id there.
            refs.change_stashes(main.git[JAIL_SIDE], {commit: "autostash"})
            stash_exchange.exchange(main, ways)
            told += "; its uncommitted edits are in `git stash list`"
    checkout.repository.tell(told)


def _autostashes(files: Files) -> set[str]:
    return objects({path: files[path] for path in files if path.lower().endswith("autostash")})


def _as_one(files: Files) -> dict[str, str]:
    return {"all": setup.name_for(sorted(files.items()))} if files else {}


def read(git_dir: Tree) -> Files:
    files: Files = {}
    for name in NAMES:
        for path, _ in git_dir.walk(name):
            if (
                len(files) < _MOST_FILES
                and (content := git_dir.read(path, _MOST_BYTES)) is not None
            ):
                files[path] = content
    return files


def objection(files: Files) -> str | None:
    """The first file that may not cross."""
    for path, content in files.items():
        name = os.path.basename(path)
        is_patch = path == f"rebase-apply/{name}" and name.isdecimal()
        allowed = _TEXT if is_patch else _CONTENT.get(name)
        if (
            allowed is None
            or path.count("/") > 1
            or not re.fullmatch(allowed, os.fsdecode(content))
        ):
            return path
    return None


def objects(files: Files) -> set[str]:
    named = (*_OBJECTS.split(), "git-rebase-todo", "todo")
    text = b"\n".join(content for path, content in files.items() if os.path.basename(path) in named)
    first_two = rf"(?m)^(?:[a-z]{{1,6}} (?:-[cC] )?)?({OBJECT_ID})\b(?: ({OBJECT_ID})$)?"
    return {each for found in re.findall(first_two, os.fsdecode(text)) for each in found if each}


def write(git_dir: Tree, files: Files) -> None:
    present = read(git_dir)
    for path, content in files.items():
        if present.get(path) != content:
            git_dir.write(path, content)
    emptied = set(DIRECTORIES).difference(map(os.path.dirname, files))
    for path in (present.keys() - files.keys()) | emptied:
        git_dir.remove(path)
