"""One private repository, and the order in which things cross between it and the host's."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from jail.errors import JailError
from jail.features.git.storage import (
    hiding,
    index_exchange,
    large_files,
    layout,
    lending,
    linked_worktrees,
    needed_files,
    operation,
    own_includes,
    planted,
    ref_exchange,
    refs,
    setup,
)
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.config_exchange import Config
from jail.features.git.storage.held import Held
from jail.features.git.storage.history import History
from jail.features.git.storage.layout import ALTERNATES, HOST, Place
from jail.features.git.storage.merging import Ways, mark
from jail.features.git.storage.needed_files import HOOKS_PATH
from jail.features.git.storage.running import ConfinedGit, Git
from jail.features.git.storage.sparse import OWN_SETTINGS
from jail.features.git.storage.worktree_settings import WorktreeSettings
from jail.linux import coreutils, inodes
from jail.linux.tree import Tree
from jail.protocol.spec import GIT_FILES

_HELD = ("hooks", "info/exclude", "info/attributes")
_WHOLE = {"HEAD": "file", "config": "file", "refs": "directory", ALTERNATES: "file"}
_KEPT_WRECKS = 3
_WAITING = [f"{k}_waiting" for k in ("refs", "index", "stashes", "operation", "sparse", "settings")]
# What git and LFS make at the top of a repository. Anything else is a command's own.
_GITS_OWN = (
    r"[A-Z_]+|config(\.worktree)?|description|gc\.(log|pid)|index|sharedindex\.\w+|packed-refs"
    r"|shallow|.*\.lock|branches|hooks|info|lfs|logs|modules|objects|refs|reftable|rr-cache"
    r"|worktrees|rebase-merge|rebase-apply|sequencer|lost-found"
)


class PrivateRepository:
    def __init__(
        self,
        place: Place,
        tell: Callable[[str], None],
        admit_gitlink: Callable[[str], bool],
        lent: Callable[[], dict[str, str]],
    ) -> None:
        """`lent` gives the objects that the jail has of its other repositories."""
        self.place, self.tell, self.admit_gitlink, self._lent = place, tell, admit_gitlink, lent
        self.work_trees: dict[str, str] = {}  # Those that the jail writes, by their git directory.
        self.checkouts: list[Checkout] = []
        self.held = [self._held(name) for name in _HELD]
        self.needed: dict[str, list[needed_files.Needed]] = {}  # By git directory.
        self.is_pending = True
        self.keeps_remotes_back = False  # In a stage, they wait until `apply` names the config.
        self.why_unread: str | None = None  # If the last `sync` could not compare the two sides.
        self._facts: dict[str, Any] = {}
        self._record = f"{place.records}/repository.json"
        self._added_settings: set[str] = set()
        self.config = Config(place, None, tell, self._added_settings)

    def _held(self, name: str) -> Held:
        record = f"{self.place.records}/{os.path.basename(name)}.json"
        hidden = self.place.setup.hidden_in(self.place.path)
        is_hidden = partial(hiding.is_hidden, self.place.setup)
        return Held(self.place.host, self.place.private, name, record, hidden, is_hidden)

    @property
    def has_begun(self) -> bool:
        return "identity" in self._facts

    @property
    def is_jails(self) -> bool:
        """Whether a command made it, and the host got a new one in its place."""
        return bool(self.config.facts.get("is_jails"))

    @property
    def has_waiting(self) -> bool:
        """Whether the host lacks a jail's change to a ref, an index or a setting."""
        pasts = (checkout.past for checkout in self.checkouts)
        return bool(self.config.waiting) or any(p.get(kind) for p in pasts for kind in _WAITING)

    @property
    def id_length(self) -> int:
        return 64 if self.config.facts.get("sha256") else 40

    @property
    def directories(self) -> set[str]:
        """Where a change calls for `sync`."""
        sides = (self.place.host.top, self.place.private.top)
        own = (f"{side}/{name}" for side in sides for name in ("info", "worktrees"))
        parts: list[Held | Checkout] = [*self.held, *self.checkouts]
        files = (file for each in self.checkouts for file in each.past.get("included", ()))
        included = (os.path.dirname(os.path.normpath(f)) for f in (*self.config.included, *files))
        return {*own, *included, *(directory for part in parts for directory in part.directories)}

    @property
    def included_groups(self) -> dict[str, list[own_includes.Group]]:
        """The settings of included files, by the host's file that includes them."""
        own = {f"{each.place.path}/{OWN_SETTINGS}": each.past for each in self.checkouts}
        groups = {file: own_includes.stored_groups(past) for file, past in own.items()}
        return {f"{self.place.path}/config": self.config.groups, **groups}

    @property
    def borrowed(self) -> dict[str, str]:
        """The host's directories of objects, by their paths in a jail."""
        return lending.borrowed(self.place, self._facts.get("alternates", ()))

    def git(self, place: Place, work_tree: str | None) -> tuple[Git, ConfinedGit]:
        top = self.place
        host = planted.git_to_write(top.setup, place.path, work_tree or "/")
        host.disarm(self.config.facts.get("programs", ()))
        borrowed = self.borrowed | (self._lent() if self.is_jails else {})
        return host, ConfinedGit(
            top.setup, top.private_root, top.relative, place.relative, self.config.trusted, borrowed
        )

    @property
    def main_git(self) -> tuple[Git, ConfinedGit]:
        return self.git(self.place, self.work_trees.get(self.place.path))

    def load(self) -> None:
        """Other jails share the records."""
        self._facts, main = setup.load(self._record), self.place.path
        self.config = Config(self.place, self.work_trees.get(main), self.tell, self._added_settings)
        self.checkouts = [
            Checkout(self, self.place._replace(path=p), self.work_trees.get(p), is_main=p == main)
            for p in (main, *layout.linked_git_dirs(main))
        ]

    def sync(self, ways: Ways, *, is_between_commands: bool) -> list[str]:
        """Returns what has begun to wait. Raises GitError or OSError, and can then be repeated."""
        self.load()
        self.is_pending, self.why_unread = True, None
        if is_between_commands and self.has_begun:
            self._restore_alternates()
        if self._is_replaced() or not self._is_whole():
            if not ways.inward or (self.has_begun and not is_between_commands):
                self.is_pending = ways.inward
                return []
            self._begin()
        elif any(ways) and not self._wait_for_locks(1.0 if is_between_commands else 0):
            return []
        elif self._facts.get("alternates_mark") != self._alternates_mark():
            self._borrow_again()
        lending.check(self.place, self._facts.get("alternates", ()))
        if self.is_jails and set(self.checkouts[0].host_refs) <= {"HEAD"}:
            self.config.follow_hash_function()
        self.config.exchange(ways, but_for_remotes=self.keeps_remotes_back)
        if ways.inward:
            self._held("shallow").sync()
        if ways.outward:  # First, or their branches would still count as checked out.
            self.checkouts = [
                *itertools.filterfalse(linked_worktrees.remove_if_dropped, self.checkouts)
            ]
        waiting = [f"{self.place.path}/config"] if self.config.has_new_waiting else []
        for checkout in self.checkouts:
            if checkout.place.private.stat("HEAD") and checkout.past:
                linked_worktrees.follow(checkout)
            elif ways.inward and (ways.outward or not linked_worktrees.is_dropped(checkout)):
                linked_worktrees.begin(checkout)
            else:
                continue
            if checkout.work_tree or checkout.is_main:
                waiting += WorktreeSettings(checkout, self.config).exchange(ways)
            self._exchange(checkout, ways, is_between_commands)
        linked_worktrees.forget_removed(self.place)
        if ways.inward:
            self.needed = {c.place.path: each for c in self.checkouts if (each := self._needed(c))}
        if not self.has_begun:  # Only now, since a commit from half an index would delete files.
            self._note_begun()
        self.is_pending = any(checkout.is_pending for checkout in self.checkouts)
        for held in self.held if self._is_whole() else ():
            paths = held.sync(self._is_granted)
            waiting += paths if held.name == "hooks" else ()
        return waiting

    def _needed(self, checkout: Checkout) -> list[needed_files.Needed]:
        if (top := checkout.work_tree) is None:
            return []
        found = (needed_files.of_checkout(self.place, top, e) for e in self._settings_of(checkout))
        return list(dict.fromkeys(itertools.chain.from_iterable(found)))

    def _settings_of(self, checkout: Checkout) -> list[dict[str, str]]:
        """The host's, less those that hold everywhere: alone, then under each of its conditions."""
        always, *shared_ifs = own_includes.named_files(self.config.facts)
        own_always, *own_ifs = own_includes.named_files(checkout.past)
        shared = {key: values[-1] for key, values in self.config.host.items()} | always
        own = dict(checkout.past.get("own_settings", ())) | own_always
        ways = [shared | each | own for each in ({}, *shared_ifs)]
        return ways + [ways[0] | each for each in own_ifs]

    def _is_granted(self, path: str, *_: object) -> bool:
        """Whether the profile names it, or its directory, as writable."""
        return any(self.place.setup.writable.get(each) for each in (path, os.path.dirname(path)))

    def _exchange(self, checkout: Checkout, ways: Ways, is_between_commands: bool) -> None:
        """The index goes first, so a commit on the other side cannot undo one that is crossing."""
        entries, tips = index_exchange.read(checkout, ways), ref_exchange.read(checkout, ways)
        if (entries or tips) and not self._is_whole():  # It is being deleted, which is no edit.
            checkout.is_pending = True
            return
        if entries or tips:
            planted.refuse_links(self.place)
        if entries:
            entries.carry_out()
        if tips:
            tips.carry_out(is_between_commands=is_between_commands)
        operation.exchange(checkout, ways)
        if (
            (entries or tips)
            and ways.inward
            and f"{self.place.borrowed}/lfs/objects" in self.borrowed
        ):
            large_files.lend(self.place)

    def _wait_for_locks(self, seconds: float) -> bool:
        """While a git holds an index, its refs are about to move too."""
        deadline = time.monotonic() + seconds
        places = (checkout.place for checkout in self.checkouts if checkout.work_tree)
        sides = [side.top for place in places for side in (place.host, place.private)]
        names = ["index.lock"] if seconds else ["index.lock", "HEAD.lock", "packed-refs.lock"]
        locks = [f"{side}/{name}" for side in sides for name in names]
        while locked := next(filter(os.path.lexists, locks), None):
            if time.monotonic() >= deadline:
                self.why_unread = f"git holds {locked}"
                if seconds and not locked.startswith(self.place.private_root):
                    self.tell(f"git holds {locked}, so nothing crosses; `jail apply` tries again")
                return False
            time.sleep(0.02)
        return True

    def strays(self) -> list[str]:
        """The names at its top that git did not make."""
        with contextlib.suppress(OSError):
            return [n for n in self.place.private.names("") if not re.fullmatch(_GITS_OWN, n)]
        return []

    def discard_own(self, *, keep_for_review: bool) -> None:
        """Drop the settings and files that stay private."""
        if self._is_whole():
            checkouts = (each for each in self.checkouts if each.place.private.stat("HEAD"))
            own = [WorktreeSettings(checkout, self.config) for checkout in checkouts]
            if self.why_unread:  # Settings need not wait for git's locks.
                with contextlib.suppress(JailError, OSError):
                    self.config.exchange(Ways())
                    for each in own:
                        each.exchange(Ways())
            for each in own:
                each.reset(keep_for_review=keep_for_review)
            self.config.reset(keep_for_review=keep_for_review)
            for name in self.strays():
                self.place.private.remove(name)

    # Making it

    def _is_whole(self, but_for: str = "") -> bool:
        kind = self.place.private.kind
        return all(kind(name) == _WHOLE[name] for name in _WHOLE if name != but_for)

    def _is_replaced(self) -> bool:
        """A stage's commits are nowhere else, so it goes on with a copy or a clone, or waits."""
        if self._facts.get("identity") == inodes.birth(self.place.path):
            return False
        if not (self.place.setup.is_staged and self.has_begun):
            return True
        tips = set(filter(refs.is_object, self.checkouts[0].host_refs.values()))
        if tips and tips == set(self.main_git[HOST_SIDE].missing(tips)):
            raise JailError(f"{self.place.path} is not the repository that the stage began with")
        self._note_begun()
        return False

    def _restore_alternates(self) -> None:
        """After `git repack -a`, a repository is sound without them."""
        private = self.place.private
        if not private.stat(ALTERNATES) and private.stat("objects") and self._is_whole(ALTERNATES):
            self._borrow_again()

    def _begin(self) -> None:
        place = self.place
        os.makedirs(place.records, 0o700, exist_ok=True)
        stores, name = os.path.split(place.private_root)
        Tree(stores, place.setup.owner).make_directory(f"{name}/{place.relative}".rstrip("/"))
        place.private.chmod("", 0o755)
        if set(place.private.names("")) - {"modules"}:
            self._set_aside()
        for name in os.listdir(place.records):
            os.unlink(f"{place.records}/{name}")
        self._facts = {}
        for name in ("objects/info", "refs/heads", "refs/tags", "hooks", "info"):
            place.private.make_directory(name)
        self.config.begin()
        self._borrow()
        self.checkouts[0].begin()
        for checkout in self.checkouts[1:]:
            checkout.past = {}

    def _note_begun(self) -> None:
        self._facts["identity"] = inodes.birth(self.place.path)
        setup.save(self._record, self._facts)

    def _set_aside(self) -> None:
        """A command has wrecked it, or the user has made another repository in its place."""
        private, wrecks = self.place.private, f"{self.place.setup.store}/broken"
        if not self._is_replaced():
            self.tell(
                f"a command destroyed the jail's copy of {self.place.path}; yours is whole, and "
                "the jail has a new copy"
            )
        os.makedirs(aside := f"{wrecks}/{time.time_ns()}", 0o700)
        for name in private.names(""):
            if name != "modules":
                HOST.rename(f"{private.top}/{name}", f"{aside}/{name}")
        for older in sorted(os.listdir(wrecks))[:-_KEPT_WRECKS]:
            coreutils.remove(f"{wrecks}/{older}")

    def _borrow(self, also: Iterable[bytes] = ()) -> None:
        """Let the private repository read the host's objects, and those that the host borrows."""
        self._facts |= {"alternates": [], "alternates_mark": self._alternates_mark()}
        if self.place.host.stat(ALTERNATES):
            told = self.main_git[HOST_SIDE].text("-c", "core.quotepath=no", "count-objects", "-v")
            self._facts["alternates"] = re.findall(r"(?m)^alternate: (/.*)", told)
        lending.check(self.place, self._facts.get("alternates", ()))
        paths = (path.encode() for path in self.borrowed if not path.endswith("/lfs/objects"))
        self.place.private.write(ALTERNATES, b"".join(path + b"\n" for path in (*paths, *also)))

    def _alternates_mark(self) -> str:
        return mark([f"{self.place.path}/{ALTERNATES}"])

    def adopt(self) -> None:
        """The jail made the private side first, and the host's is new and empty."""
        os.makedirs(self.place.records, 0o700, exist_ok=True)
        self.load()
        self._facts = {}
        self.config.begin(is_jails=True)
        # A clone of one of the jail's borrows what that does, or with `--shared` from that itself.
        self._borrow([*self._alternates(), *self._shared_with_it()])
        self.checkouts[0].adopt()
        self._note_begun()

    def _alternates(self) -> list[bytes]:
        named = self.place.private.read(ALTERNATES, 1 << 16) or b""
        return re.findall(rb"(?m)^%s/\w+/objects$" % GIT_FILES.encode(), named)

    def _shared_with_it(self) -> Iterator[bytes]:
        named = os.fsdecode(self.place.private.read(ALTERNATES, 1 << 16) or b"")
        for line in named.splitlines():
            objects = self.place.setup.on_host(line, f"{self.place.path}/objects")
            lender = self.place._replace(path=os.path.dirname(objects))
            if (path := f"{lender.borrowed}/objects") in self._lent():
                yield path.encode()

    def borrow_again(self) -> None:
        """After a move, the jail has the host's objects under another name."""
        self.load()
        if self._is_whole():
            self._borrow_again()

    def _borrow_again(self) -> None:
        self._borrow(self._alternates()[1:])  # The first is the repository's own.
        setup.save(self._record, self._facts)

    # For its checkouts

    def bring(self, objects: Iterable[str]) -> None:
        host, private = self.main_git
        try:
            if missing := host.missing(objects := set(objects)):
                host.fetch(private, missing)
                large_files.bring(self.place)
        finally:  # Some may have arrived, and what a jail calls a blob may be a commit.
            self.history.note_commits(host, objects)

    @property
    def history(self) -> History:
        tips = (tip for checkout in self.checkouts for tip in checkout.tips_beside_branches)
        return History(self.place, self.id_length, tips, self._hook_directories())

    def _hook_directories(self) -> Iterator[str]:
        """Those that the host's `core.hooksPath` names in a work tree, each from its top."""
        possible = itertools.chain.from_iterable(map(self._settings_of, self.checkouts))
        own = (setting for each in possible for setting in each.items())
        named = {value for key, value in (*own, *self.place.setup.passed) if key == HOOKS_PATH}
        for top, value in itertools.product(self.work_trees.values(), named):
            path = os.path.realpath(os.path.join(top, os.path.expanduser(value)))
            if path.startswith(f"{top}/"):
                yield path.removeprefix(f"{top}/")

    def branches_in_use(self) -> tuple[set[str], set[str]]:
        is_bare = self._settings_of(self.checkouts[0])[0].get("core.bare") == "true"
        heads = {c: refs.target(c.host_refs.get("HEAD")) for c in self.checkouts[is_bare:]}
        return set(heads.values()), {head for c, head in heads.items() if c.work_tree is None}
