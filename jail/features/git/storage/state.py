"""A work tree's refs, stashes, index, unfinished merge and settings, for checkpoints and `undo`."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from jail.errors import JailError
from jail.features.git.storage import index, layout, notes, operation, planted, refs, settings
from jail.features.git.storage.layout import Place
from jail.features.git.storage.running import Git, configure
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.sparse import MOST_BYTES, PATTERNS, Sparse
from jail.linux.tree import Tree
from jail.policy.git_logins import without_login

State = dict[str, Any]  # As JSON holds it.
# The states before and after an apply or an undo. A run has no end, since all that follows it goes.
Step = tuple[State, State | None]
_MOST_NAMES = 20


def read(git: Git) -> State:
    found = refs.read(git, shared=True)
    files = operation.read(git_dir := Tree(git.env["GIT_DIR"]))
    listed = git.settings()
    sparse = Sparse.of(dict(row.setting for row in listed), git_dir.read(PATTERNS, MOST_BYTES))
    return {
        "refs": {
            name: found[name] for name in found if name == "HEAD" or name.startswith(refs.WORK)
        },
        "stashes": list(refs.read_stashes(git).items()),
        "index": os.fsdecode(index.listing(git)),
        "operation": {path: os.fsdecode(content) for path, content in files.items()},
        "settings": _settings(listed),
        "sparse": [list(sparse.switches), os.fsdecode(sparse.patterns)],
    }


def _settings(listed: list[settings.Listed]) -> dict[str, list[str] | None]:
    """Those that a jail can change. None stands for a URL with a login, which is not saved."""
    local = [row for row in listed if row.scope == "local"]
    values = settings.by_key(row.setting for row in local if row.file == local[0].file)
    return {
        key: values[key] if values[key] == [*map(without_login, values[key])] else None
        for key in filter(settings.is_undoable, values)
    }


class Return(NamedTuple):
    """What takes a work tree from its present state to an earlier one."""

    git: Git
    now: State
    refs: dict[str, str | None]
    stashes: dict[str, str | None]
    entries: dict[bytes, index.Records | None]
    operation: operation.Files | None
    settings: dict[str, list[str]]
    sparse: Sparse | None
    lost: list[str]  # What cannot come back, as git has since pruned it.
    unsaved: list[str]  # The settings that cannot, as they had a login.

    @property
    def has_changes(self) -> bool:
        changes = (self.refs, self.stashes, self.entries, self.settings, self.sparse)
        return any(changes) or self.operation is not None

    def lines(self) -> Iterator[str]:
        for name, value in self.refs.items():
            yield f"{name}: {refs.short(self.now['refs'].get(name))} -> {refs.short(value)}"
        for message in self.stashes.values():
            yield f"the stash comes back: {message}"
        names = sorted(map(os.fsdecode, self.entries))
        yield from (f"index: {name}" for name in names[:_MOST_NAMES])
        if len(names) > _MOST_NAMES:
            yield f"index: and {len(names) - _MOST_NAMES} more"
        if self.operation is not None:
            yield f"a merge or rebase is {'as it was' if self.operation else 'called off'}"
        for key, values in self.settings.items():
            yield f"{key}: {', '.join(values) or 'is unset'}"
        if self.sparse:
            yield "the sparse patterns are as they were"

    def take(self, given: Setup) -> None:
        git_dir = self.git.env["GIT_DIR"]
        common = layout.common_dir_of(git_dir)
        if self.settings:
            planted.refuse_links(Place(given, common, common))
        for key, values in self.settings.items():
            notes.remember_setting(given.state_dir, common, key, values)  # For an undo of this.
            configure(given, f"{common}/config", key, values)
        if self.sparse:
            self.sparse.give_to_host(Place(given, common, git_dir))
        if self.entries:
            index.change(self.git, self.entries, _id_length(self.git))
            index.refresh(self.git)
        refs.change_stashes(self.git, self.stashes)
        before = self.now["refs"]
        if deleted := {
            n: before[n] for n, v in self.refs.items() if not v and refs.is_object(before[n])
        }:
            refs.keep_deleted(self.git, deleted)
        for name, error in refs.change(self.git, before, self.refs, "jail: undo"):
            raise JailError(f"cannot put {name} back: {error}")
        if self.operation is not None:
            operation.write(Tree(git_dir, given.owner), self.operation)


def _reverted(now: State, then: State, after: State | None) -> State:
    """`now`, without what changed from `then` to `after`, or without all since `then`."""
    then = now | then  # An older checkpoint says nothing of settings.
    if after is None:
        return then

    def undone(now: dict[Any, Any], then: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
        changed = {key for key in {**then, **after} if then.get(key, ()) != after.get(key, ())}
        kept = {key: now[key] for key in now if key not in changed}
        return kept | {key: then[key] for key in then if key in changed}

    states = (now, then, after)
    shared, entries = index.differing([os.fsencode(each["index"]) for each in states], ())
    back = {
        **{part: undone(*(each[part] for each in states)) for part in ("refs", "settings")},
        "stashes": list(undone(*(dict(each["stashes"]) for each in states)).items()),
        "index": os.fsdecode(index.joined(shared, undone(*entries))),
        **{p: now[p] if then[p] == after[p] else then[p] for p in ("operation", "sparse")},
    }
    # HEAD, its branch, the index and a merge belong together. Once HEAD has moved, all go back.
    if _head(now) != _head(after) and _checked_out(back) != _checked_out(now):
        names = {"HEAD", _head(then)[0]}
        others = {name: value for name, value in back["refs"].items() if name not in names}
        back["refs"] = others | {name: then["refs"][name] for name in names & then["refs"].keys()}
        back |= {part: then[part] for part in ("index", "operation")}
    return back


def _head(state: State) -> tuple[str, str | None]:
    """What HEAD names, and the commit of that branch."""
    named = refs.target(state["refs"].get("HEAD"))
    return named, state["refs"].get(named)


def _checked_out(state: State) -> tuple[object, ...]:
    return _head(state), set(state["index"].split("\0")), state["operation"]


def way_back(
    given: Setup, git: Git, steps: list[Step], work_trees: list[str], *, with_shared: bool
) -> Return:
    """`steps` come oldest first. A branch that is checked out outside `work_trees` stays."""
    busy = _checked_out_elsewhere(git, work_trees)
    now = then = read(git)
    for before, after in reversed(steps):
        then = _reverted(then, before, after)
    names = {**now["refs"], **then["refs"]} if with_shared else ["HEAD"]
    moves = {n: then["refs"].get(n) for n in names if then["refs"].get(n) != now["refs"].get(n)}
    stashes = {c: m for c, m in then["stashes"] if with_shared and c not in dict(now["stashes"])}
    _, (present, wanted) = index.differing([os.fsencode(s["index"]) for s in (now, then)], ())
    entries = {p: wanted.get(p) for p in {**present, **wanted} if present.get(p) != wanted.get(p)}
    tips = (value for value in moves.values() if refs.is_object(value))
    missing = set(git.missing([*tips, *stashes, *index.blobs(entries.values())]))
    gone = {path for path in entries if index.blobs([entries[path]]) & missing}
    files = {path: os.fsencode(text) for path, text in then["operation"].items()}
    switches, patterns = then["sparse"]
    return Return(
        git,
        now,
        {name: value for name, value in moves.items() if name not in busy and value not in missing},
        {commit: message for commit, message in stashes.items() if commit not in missing},
        {path: records for path, records in entries.items() if path not in gone},
        files if then["operation"] != now["operation"] else None,
        _earlier_settings(given, git, then["settings"], now["settings"]) if with_shared else {},
        Sparse(tuple(switches), os.fsencode(patterns)) if then["sparse"] != now["sparse"] else None,
        [*(name for name in moves if moves[name] in missing), *map(os.fsdecode, gone)],
        _unsaved(given, git, then["settings"], now["settings"]) if with_shared else [],
    )


def _earlier_settings(given: Setup, git: Git, then: State, now: State) -> dict[str, list[str]]:
    """Of those that jail has changed. The keys of a remote or a branch go back all, or none."""
    common = layout.common_dir_of(git.env["GIT_DIR"])
    now = now | _second_names(git, then, now)
    pairs = {key: (then.get(key, []), now.get(key, [])) for key in {**now, **then}}
    changed = {key: pairs[key] for key in pairs if pairs[key][0] != pairs[key][1]}
    kept = {
        _whole_of(key)
        for key, (old, new) in changed.items()
        if None in (old, new) or not notes.knows_setting(given.state_dir, common, key, new)
    }
    return {key: old for key, (old, _) in changed.items() if _whole_of(key) not in kept}


def _second_names(git: Git, then: State, now: State) -> dict[str, list[str]]:
    """The new URLs with a login that an older remote has too, so that removing them loses none."""
    if not (new := [key for key in now if now[key] is None and key not in then]):
        return {}
    values = settings.by_key(row.setting for row in git.settings() if row.scope == "local")
    older = {url for key in then if then[key] is None for url in values.get(key, ())}
    return {key: values[key] for key in new if key in values and older.issuperset(values[key])}


def _unsaved(given: Setup, git: Git, then: State, now: State) -> list[str]:
    """Of those that jail has changed."""
    common = layout.common_dir_of(git.env["GIT_DIR"])
    changed = (key for key in then if then[key] is None and now.get(key, []) is not None)
    return [k for k in changed if notes.knows_setting(given.state_dir, common, k, now.get(k, []))]


def _whole_of(key: str) -> str:
    return key if settings.generic(key) == key else key.rpartition(".")[0]


def _checked_out_elsewhere(git: Git, work_trees: list[str]) -> set[str]:
    listed = git.text("for-each-ref", "--format=%(refname) %(worktreepath)%00", "refs/heads/")
    pairs = (line.partition(" ") for line in listed.split("\0\n"))
    own = ("", git.env["GIT_DIR"], *work_trees)  # Git names a submodule by its git directory.
    return {name for name, _, path in pairs if path not in own}


def _id_length(git: Git) -> int:
    return 64 if git.text("rev-parse", "--show-object-format") == "sha256\n" else 40
