"""Hidden paths that git tracks, which a commit must not record as emptied or deleted."""

import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from jail.features.git.plan import index as git_index
from jail.features.git.plan.index import IndexEntry
from jail.features.git.plan.planning import Found
from jail.features.git.plan.repositories import Repository
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rule, Rules, ancestors, decide, enclosing, within
from jail.protocol.spec import Allow, Step, StepKind

_MAX_COPY = 1 << 16


class Hidden(NamedTuple):
    repository: Repository
    rule: Rule
    name: str  # From the top of the work tree.
    entries: tuple[IndexEntry, ...]  # Those at or below it that git compares with the disk.
    copy: str | None  # Its content, if that is just what the index has.

    @property
    def path(self) -> str:
        return f"{self.repository.work_tree}/{self.name}"


def find(draft: Draft, found: Found, rules: Rules) -> Iterator[Hidden]:
    """Every hidden path in a work tree, tracked or not."""
    hidden = {
        rule.origin: rule
        for rule in rules.values()
        if rule.origin and not rule.visible and _is_inside_a_grant(rules, rule)
    }
    for repository in found.repositories:
        top, index = repository.work_tree, found.indexes.get(repository.git_dir)
        if top is None or index is None:
            continue
        names = {path[len(top) + 1 :]: rule for path, rule in hidden.items() if within(path, top)}
        for name, all_entries in index.at_or_below(names.keys() - {""}).items():
            entries = tuple(entry for entry in all_entries if not entry.is_skipped)
            each = Hidden(repository, names[name], name, entries, None)
            if entries and each.rule.access == Access.BLANK:
                each = each._replace(copy=_copy(draft, each))
            yield each


def _is_inside_a_grant(rules: Rules, rule: Rule) -> bool:
    outer = enclosing(rules, rule.path)
    return outer is not None and outer.from_host


def _copy(draft: Draft, hidden: Hidden) -> str | None:
    """The jail can read that content from git anyway. A copy keeps later edits from it."""
    entry, content = hidden.entries[0], draft.host.read(hidden.path, _MAX_COPY)
    if git_index.blob_id(content, hidden.repository.hash_name) != entry.object_id:
        return None
    return os.fsdecode(content)


def adjusted(steps: tuple[Step, ...], hidden: tuple[Hidden, ...], rules: Rules) -> tuple[Step, ...]:
    """`steps`, with covers that git does not take for changes."""
    copies = {each.rule.path: _copy_step(each) for each in hidden if each.copy is not None}
    shown = [copies.get(step.target, step) for step in steps]
    obstacles = (step for each in hidden if each.rule.is_dir for step in _obstacle(each, rules))
    return (*shown, *obstacles)


def _copy_step(hidden: Hidden) -> Step:
    flags = Allow.EXECUTE if hidden.entries[0].mode & stat.S_IXUSR else Allow.NOTHING
    return Step(StepKind.BLANK, hidden.rule.path, hidden.copy or "", flags)


def _obstacle(hidden: Hidden, rules: Rules) -> Iterator[Step]:
    """Git takes the files of an empty directory for deleted, but stops at an unreadable one."""
    top = hidden.rule.path
    for entry in hidden.entries:
        path = top + entry.name.removeprefix(hidden.name)
        is_file = stat.S_ISREG(entry.mode) and path != top
        if is_file and _can_be_made(path) and decide(rules, path) is hidden.rule:
            between = [directory for directory in ancestors(path) if len(directory) > len(top)]
            yield from (Step(StepKind.DIRECTORY, directory) for directory in reversed(between))
            yield from (Step(StepKind.FILE, path), Step(StepKind.BLOCK, path))
            return


def _can_be_made(path: str) -> bool:
    """A jail can write any name into the index, also one with `..`."""
    encoded = os.fsencode(path)
    fits = len(encoded) < 2048 and all(len(part) < 256 for part in encoded.split(b"/"))
    return fits and path == os.path.normpath(path)
