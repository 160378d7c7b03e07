"""A jail's commits that record a hidden file as the jail sees it.

Git makes one after `add -f`, or once `read-tree` has dropped the index's flags. A merge of it would
put the cover in place of the user's secret, as git overwrites an ignored file without asking.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jail.features.git.storage import hiding
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.objects import object_id

_RAW = ("--raw", "-z", "--no-abbrev", "--no-renames")
# A jail's commits reach the host unchecked by these refs too, as the parents of a stash do.
_HOSTS = (*(f"--exclude=refs/{n}" for n in ("stash", "jail/*", "rewritten/*", "bisect/*")), "--all")
_INDEX = "index.jail"  # In the git directory, where even a fenced git can write.


class Tip(NamedTuple):
    """The end of some work of a jail's. The host has its objects already."""

    value: str
    on_host: str = "HEAD"  # What it would take the place of.
    # Whether its files are meant for this work tree. A command can rewrite a cover, so any version
    # of an untracked secret then counts as one.
    is_checked_out: bool = False


class _Change(NamedTuple):
    old_mode: str
    old_blob: str
    blob: str  # Empty for a deletion.
    path: str


def _parsed(listed: str) -> Iterator[_Change]:
    """A merge has a colon, a mode and a blob for each parent, and then its own."""
    for colons, facts, path in re.findall(r"(:+)([^\0]+)\0([^\0]+)\0", listed):
        fields = facts.split()
        blob = fields[-2] if fields[-2].strip("0") else ""
        yield _Change(fields[0], fields[len(colons) + 1], blob, path)


class CoveredCommits:
    def __init__(self, checkout: Checkout, others: Iterable[str] = ()) -> None:
        """It passes over the host's commits, and over `others` with their history."""
        self._checkout, self._git, self._others = checkout, checkout.git[HOST_SIDE], [*others]
        self.hidden = [p for p in checkout.hidden if HOST.stat(f"{checkout.work_tree}/{p}")]
        self._paths = ["--", *(f":(literal){path}" for path in self.hidden)]
        self._is_cover = functools.cache(functools.partial(hiding.is_cover, self._git))
        self.overwritten_by = functools.cache(self._overwritten_by)

    def find(self, tips: Mapping[str, Tip]) -> dict[str, str]:
        """One such path for each name that has one."""
        if not self.hidden or not tips:
            return {}
        if len(tips) > 1 and not self._log(tips.values()):  # One git run clears most exchanges.
            return {}
        return {
            name: change.path
            for name, tip in tips.items()
            for change in self._covered(tip, self._log([tip]))
        }

    def _overwritten_by(self, revision: str) -> list[str]:
        """The untracked secrets that a reset to it would overwrite, whoever made that commit."""
        if not self.hidden:
            return []
        nothing = object_id(b"tree", b"", "0" * self._checkout.repository.id_length)
        listed = self._git.attempt("diff-tree", "-r", *_RAW, nothing, revision, *self._paths)
        return [
            path
            for *_, blob, path in _parsed(listed or "")  # A branch may have no commit yet.
            if HOST.stat(f"{self._checkout.work_tree}/{path}")
            and path not in self._tracked
            and not self._checkout.holds(path, blob)
        ]

    @functools.cached_property
    def _tracked(self) -> set[str]:
        return set(self._git.text("ls-files", "-z", *self._paths).split("\0"))

    def edited(self) -> list[str]:
        """The tracked secrets in which the user has changes that git has not got."""
        listed = self._git.text("ls-files", "-z", "--modified", *self._paths) if self.hidden else ""
        return listed.split("\0")[:-1]

    def without_covers(self, tip: Tip) -> str:
        """The same commits, each with those paths as its parent has them, and with no signature."""
        new: dict[str, str] = {}
        for commit in self._new("rev-list", [tip], "--reverse", "--topo-order").split():
            new[commit] = self._remade(tip, commit, new)
        self._checkout.repository.bring(new.values())
        last = [*new.values()][-1]
        if self._git.text("cat-file", "-t", tip.value) != "tag\n":
            return last
        rest = self._git.text("cat-file", "tag", tip.value).split("\n", 2)[2]
        return self._write("tag", f"object {last}\ntype commit\n{rest.partition('-----BEGIN ')[0]}")

    def as_checked_out(self, revision: str) -> str:
        """Its tree, less the files that a jail's git could not put in place of a secret."""
        zeros = "0" * self._checkout.repository.id_length
        return self._tree(
            revision, "".join(f"0 {zeros}\t{p}\0" for p in self.overwritten_by(revision))
        )

    def _tree(self, revision: str, entries: str) -> str:
        """Its tree with these entries, which are as `update-index --index-info` takes them."""
        git, env = self._git, {"GIT_INDEX_FILE": f"{self._checkout.place.path}/{_INDEX}"}
        try:
            git("read-tree", "--no-sparse-checkout", revision, env=env)
            git("update-index", "-z", "--index-info", input=os.fsencode(entries), env=env)
            return git("write-tree", "--missing-ok", env=env).decode().strip()
        finally:
            self._checkout.place.host.remove(_INDEX)

    def _write(self, kind: str, text: str) -> str:
        return self._git.text("hash-object", "-t", kind, "-w", "--stdin", input=text).strip()

    def _remade(self, tip: Tip, commit: str, new: Mapping[str, str]) -> str:
        git = self._git
        head, _, message = git.text("cat-file", "commit", commit).partition("\n\n")
        old_parents = re.findall(r"(?m)^parent (\w+)$", head)
        parents = [new.get(each, each) for each in old_parents]
        base = parents[0] if parents else object_id(b"tree", b"", commit)
        listed = git.text("diff-tree", "-r", *_RAW, base, commit, *self._paths)
        undone = [
            change
            for change in self._covered(tip, listed)
            if all(self._blob(merged, change.path) != change.blob for merged in parents[1:])
        ]
        if not undone and parents == old_parents:
            return commit
        entries = "".join(f"{each.old_mode} {each.old_blob}\t{each.path}\0" for each in undone)
        lines = [f"tree {self._tree(commit, entries)}"]
        lines += (f"parent {each}" for each in parents)
        lines += re.findall(r"(?m)^(?:author|committer|encoding) .*", head)
        return self._write("commit", "\n".join([*lines, "", message]))

    def _new(self, command: str, tips: Iterable[Tip], *arguments: str) -> str:
        """Run it on the commits of theirs that a jail has made."""
        revisions = [*(tip.value for tip in tips), *(f"^{each}" for each in self._others), ""]
        return self._git.text(
            command, "--stdin", "--not", *_HOSTS, *arguments, input="\n".join(revisions)
        )

    def _log(self, tips: Iterable[Tip]) -> str:
        return self._new(
            "log", tips, "--format=", "--root", "--full-history", "-c", *_RAW, *self._paths
        )

    def _covered(self, tip: Tip, listed: str) -> Iterator[_Change]:
        for change in _parsed(listed):
            if not change.blob:
                # A hidden directory looks empty. A hidden file is there, so its removal is meant.
                is_covered = change.path not in self.hidden
            elif tip.is_checked_out and change.path in self.overwritten_by(tip.value):
                is_covered = True
            else:
                is_covered = self._is_cover(change.blob)
            if is_covered and not self._is_users(tip, change):
                yield change

    def _is_users(self, tip: Tip, change: _Change) -> bool:
        """Whether the host has it so, as when a command has amended a commit of the user's."""
        blob = self._blob(tip.on_host, change.path)
        if not change.blob:
            fork = self._git.attempt("merge-base", tip.on_host, tip.value)
            return not blob and bool(fork and self._blob(fork.strip(), change.path))
        return blob == change.blob or self._checkout.holds(change.path, change.blob)

    def _blob(self, commit: str, path: str) -> str:
        return (self._git.attempt("rev-parse", "-q", "--verify", f"{commit}:{path}") or "").strip()
