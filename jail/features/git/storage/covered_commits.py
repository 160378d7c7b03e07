"""A jail's commits that record a hidden file as the jail sees it.

Git makes one after `add -f`, or once `read-tree` has dropped the index's flags. A merge of it would
put the cover in place of the user's secret, as git overwrites an ignored file without asking.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jail.features.git.storage import hiding, refs
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.objects import object_id

_RAW = ("--raw", "-z", "--no-abbrev", "--no-renames")
_INDEX = "index.jail"  # In the git directory, where even a fenced git can write.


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
    def __init__(
        self, checkout: Checkout, host: Mapping[str, str], changes: Mapping[str, str | None]
    ) -> None:
        """The host has the objects of `changes` already."""
        self._checkout, self._git, self._host = checkout, checkout.git[HOST_SIDE], host
        self._hidden = checkout.hidden_on_disk()
        self._paths = ["--", *(f":(literal){path}" for path in self._hidden)]
        self._tips = {name: tip for name, tip in changes.items() if tip and refs.is_object(tip)}
        self._is_cover = functools.cache(functools.partial(hiding.is_cover, self._git))

    def find(self, wanted: Iterable[str]) -> dict[str, str]:
        """One such path for each of these names that has one."""
        names = [name for name in wanted if name in self._tips]
        if not self._hidden or not names or not any(self._covered(self._log(names))):
            return {}
        return {
            name: change.path
            for name in names
            for change in self._covered(self._log([name]))
            if not self._is_users(name, change)
        }

    def overwritten_by(self, tip: str) -> str | None:
        """A hidden file that a reset to `tip` would overwrite, whoever made that commit."""
        if not self._hidden:
            return None
        nothing = object_id(b"tree", b"", "0" * self._checkout.repository.id_length)
        listed = self._git.attempt("diff-tree", "-r", *_RAW, nothing, tip, *self._paths)
        paths = (
            change.path
            for change in _parsed(listed or "")  # A branch may have no commit yet.
            if self._would_overwrite(change) and not self._checkout.holds(change.path, change.blob)
        )
        return next(paths, None)

    def without_covers(self, name: str) -> str:
        """The same commits, each with those paths as its parent has them, and with no signature."""
        new: dict[str, str] = {}
        try:
            for commit in self._new("rev-list", [name], "--reverse", "--topo-order").split():
                new[commit] = self._remade(name, commit, new)
        finally:
            self._checkout.place.host.remove(_INDEX)
        self._checkout.repository.bring(new.values())
        tip, last = self._tips[name], [*new.values()][-1]
        if self._git.text("cat-file", "-t", tip) != "tag\n":
            return last
        rest = self._git.text("cat-file", "tag", tip).split("\n", 2)[2].partition("-----BEGIN ")[0]
        return self._write("tag", f"object {last}\ntype commit\n{rest}")

    def _write(self, kind: str, text: str) -> str:
        return self._git.text("hash-object", "-t", kind, "-w", "--stdin", input=text).strip()

    def _remade(self, name: str, commit: str, new: Mapping[str, str]) -> str:
        git, env = self._git, {"GIT_INDEX_FILE": f"{self._checkout.place.path}/{_INDEX}"}
        head, _, message = git.text("cat-file", "commit", commit).partition("\n\n")
        old_parents = re.findall(r"(?m)^parent (\w+)$", head)
        parents = [new.get(each, each) for each in old_parents]
        base = parents[0] if parents else object_id(b"tree", b"", commit)
        listed = git.text("diff-tree", "-r", *_RAW, base, commit, *self._paths)
        undone = [
            change
            for change in self._covered(listed)
            if not self._is_users(name, change)
            and all(self._blob(merged, change.path) != change.blob for merged in parents[1:])
        ]
        if not undone and parents == old_parents:
            return commit
        entries = "".join(f"{each.old_mode} {each.old_blob}\t{each.path}\0" for each in undone)
        git("read-tree", "--no-sparse-checkout", commit, env=env)
        git("update-index", "-z", "--index-info", input=os.fsencode(entries), env=env)
        lines = [f"tree {git('write-tree', '--missing-ok', env=env).decode().strip()}"]
        lines += (f"parent {each}" for each in parents)
        lines += re.findall(r"(?m)^(?:author|committer|encoding) .*", head)
        return self._write("commit", "\n".join([*lines, "", message]))

    def _new(self, command: str, names: list[str], *arguments: str) -> str:
        """Run it on the commits of theirs that neither the host nor a remote has."""
        fetched = (tip for name, tip in self._tips.items() if name.startswith("refs/remotes/"))
        revisions = [*(self._tips[name] for name in names), *(f"^{tip}" for tip in fetched), ""]
        return self._git.text(
            command, "--stdin", "--not", "--all", *arguments, input="\n".join(revisions)
        )

    def _log(self, names: list[str]) -> str:
        return self._new(
            "log", names, "--format=", "--root", "--full-history", "-c", *_RAW, *self._paths
        )

    def _covered(self, listed: str) -> Iterator[_Change]:
        for change in _parsed(listed):
            if change.blob:
                if self._is_cover(change.blob) or self._would_overwrite(change):
                    yield change
            # A hidden directory looks empty. A hidden file is there, so its removal is meant.
            elif change.path not in self._hidden:
                yield change

    def _would_overwrite(self, change: _Change) -> bool:
        """Whether it adds a file that the user has untracked. A command can rewrite its cover."""
        is_added = not change.old_blob.strip("0")
        if not is_added or not HOST.stat(f"{self._checkout.work_tree}/{change.path}"):
            return False
        return change.path not in self._tracked

    @functools.cached_property
    def _tracked(self) -> set[str]:
        return set(self._git.text("ls-files", "-z", *self._paths).split("\0"))

    def _is_users(self, name: str, change: _Change) -> bool:
        """Whether the host has it so, as when a command has amended a commit of the user's."""
        tip = self._host.get(name, "HEAD").removeprefix("ref: ")
        blob = self._blob(tip, change.path)
        if not change.blob:
            fork = self._git.attempt("merge-base", tip, self._tips[name])
            return not blob and bool(fork and self._blob(fork.strip(), change.path))
        return blob == change.blob or self._checkout.holds(change.path, change.blob)

    def _blob(self, commit: str, path: str) -> str:
        return (self._git.attempt("rev-parse", "-q", "--verify", f"{commit}:{path}") or "").strip()
