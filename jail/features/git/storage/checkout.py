"""One git directory on both sides, with what each side had when they last met."""

import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol

from jail.features.git.storage import head_reflog, refs, setup
from jail.features.git.storage.config_exchange import Config
from jail.features.git.storage.history import History
from jail.features.git.storage.layout import HOST, Place, common_dir_of
from jail.features.git.storage.merging import Ways, mark
from jail.features.git.storage.objects import object_id
from jail.features.git.storage.running import ConfinedGit, Git
from jail.features.git.storage.sparse import OWN_SETTINGS, PATTERNS
from jail.linux.tree import Tree

HOST_SIDE, JAIL_SIDE = SIDES = 0, 1
_PER_WORK_TREE = ("refs/bisect/", "refs/rewritten/", "refs/worktree/")


class Repository(Protocol):
    """What a checkout needs of the repository that it belongs to."""

    config: Config
    tell: Callable[[str], None]
    admit_gitlink: Callable[[str], bool]
    checkouts: list["Checkout"]

    @property
    def id_length(self) -> int: ...

    def git(self, place: Place, work_tree: str | None) -> tuple[Git, ConfinedGit]: ...

    def bring(self, objects: Iterable[str]) -> None:
        """Have the host get these, and note the commits among them as a jail's. Raises GitError."""

    @property
    def history(self) -> History: ...

    def branches_in_use(self) -> tuple[set[str], set[str]]:
        """Those that the host has checked out: anywhere, and out of the jail's reach."""


class Checkout:
    def __init__(
        self, repository: Repository, place: Place, work_tree: str | None, *, is_main: bool
    ) -> None:
        """Without a `work_tree` that the jail writes, only HEAD is followed, and only inward."""
        self.repository, self.place, self.work_tree = repository, place, work_tree
        self.is_main = is_main
        self.hidden = place.setup.hidden_in(work_tree) if work_tree else []
        self.past: dict[str, Any] = setup.load(f"{place.records}/past.json")
        self.directories: list[str] = []  # On both sides, for a watcher.
        # The jail's refs that have not crossed in this exchange, and what has become of each.
        self.withheld: dict[str, Literal["undone", "waiting"]] = {}
        self.is_pending = False  # Something could not cross yet, and no event may say when it can.

    @property
    def git(self) -> tuple[Git, ConfinedGit]:
        host, private = self.repository.git(self.place, self.work_tree)
        host.disarm(key for key, _ in self.past.get("own_settings", ()))
        return host, private

    @property
    def host_refs(self) -> refs.Refs:
        known: refs.Refs = self.past.get("refs", [{}])[HOST_SIDE]
        return known

    @property
    def tips_beside_branches(self) -> list[str]:
        """The host's stashes and detached HEAD. Git could take a name for a remote's ref."""
        stashes = self.past.get("stashes", [{}])[HOST_SIDE]
        return [tip for tip in (*stashes, self.host_refs.get("HEAD", "")) if refs.is_object(tip)]

    @property
    def host_mark(self) -> list[str] | None:
        """It changes with the host's refs, index, merge and settings. None if it is not known."""
        kinds = ("refs", "index", "operation")
        marks = [self.past.get(f"{kind}_marks", [""])[HOST_SIDE] for kind in kinds]
        files = [f"{self.place.path}/{name}" for name in (OWN_SETTINGS, PATTERNS)]
        files.append(f"{common_dir_of(self.place.path)}/config")
        return [*marks, mark(files)] if all(marks) else None

    def remember(self, **facts: Any) -> None:
        self.past |= facts
        setup.save(f"{self.place.records}/past.json", self.past)

    def marks(
        self, kind: str, paths: Callable[[Tree], Iterable[str]], *also: Any
    ) -> list[str] | None:
        """One for each side. None if neither has changed.

        Do not store that of a side which you then write: it would match again once that is undone.
        """
        sides = (self.place.host, self.place.private)
        marks = [mark([f"{side.top}/{name}" for name in paths(side)], *also) for side in sides]
        return None if marks == self.past.get(f"{kind}_marks") else marks

    def is_untouched(self, kind: str, marks: list[str], ways: Ways, side: int) -> bool:
        """After an exchange both ways, such a side need not be read again."""
        return all(ways) and bool(self.past.get(f"{kind}_marks", ["", ""])[side] == marks[side])

    def holds(self, path: str, blob: str) -> bool:
        """Whether the host's file is that blob, as it is when the jail's git has checked it out."""
        content = HOST.read(f"{self.work_tree}/{path}", 1 << 20)
        return content is not None and object_id(b"blob", content, blob) == blob

    def forget(self) -> None:
        os.makedirs(self.place.records, 0o700, exist_ok=True)
        for name in ("past.json", "index.0", "index.1"):
            Tree(self.place.records).remove(name)
        self.past = {}

    def adopt(self) -> None:
        """The jail made its side first, and the host's is new and empty."""
        self.forget()
        head = refs.read(self.repository.git(self.place, None)[HOST_SIDE], shared=False)["HEAD"]
        self.remember(refs=[{"HEAD": head}, {}], is_jails=True)

    def begin(self) -> None:
        """Make the private side, with the host's refs. No git has to run there for that."""
        private = self.place.private
        self.forget()
        host = refs.read(self.git[HOST_SIDE], shared=self.is_main)
        host.pop("refs/stash", None)
        packed = {
            name: value
            for name, value in host.items()
            if refs.is_object(value) and "/" in name and not name.startswith(_PER_WORK_TREE)
        }
        if packed:
            lines = "".join(f"{value} {name}\n" for name, value in packed.items())
            private.write("packed-refs", os.fsencode(lines))
        self.remember(reflog_end=head_reflog.begin(self.place))
        first = (
            self.git[HOST_SIDE].attempt("rev-parse", "-q", "--verify", "HEAD")
            if self.place.setup.is_new_stage
            else None
        )
        self.remember(refs=[host, host], first_commit=first and first.strip())
        for name in sorted(host.keys() - packed.keys(), reverse=True):  # HEAD makes it whole.
            private.write(name, os.fsencode(f"{host[name]}\n"))
