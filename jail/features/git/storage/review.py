"""What waits in a store for `jail apply`: a stage's commits, and whatever any jail holds back."""

import contextlib
import glob
import os
import stat
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from jail.errors import JailError, StageError
from jail.features.git.storage import commits, layout, recovery, refs, repair, setup
from jail.features.git.storage.checkout import HOST_SIDE, JAIL_SIDE, Checkout
from jail.features.git.storage.commits import Wanted
from jail.features.git.storage.held import Held
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.merging import Ways
from jail.features.git.storage.private import PrivateRepository
from jail.features.git.storage.settings import Changes, Values, is_of_a_remote
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.sparse import OWN_SETTINGS, PATTERNS
from jail.features.git.storage.trees import Trees
from jail.features.git.storage.worktree_settings import WorktreeSettings
from jail.linux import atomic

Action = Literal["added", "changed", "deleted"]
_MOST_NAMES = 50


class Item(NamedTuple):
    """One thing that waits. It crosses by `send`, or with the rest of its `repository`."""

    path: str  # From the workspace. A repository's parts are named as if it were a `.git`.
    action: Action
    mode: int = stat.S_IFREG | 0o644
    old_mode: int | None = None
    repository: str | None = None
    send: Callable[[], None] | None = None
    is_held: bool = False  # The host would obey it, so the user must name it.
    version: str | None = None  # What exactly would cross, unless the story says so at little cost.
    is_conflict: bool = False
    file: str | None = None  # The host's file that it replaces.
    work_tree: str | None = None  # One whose git state it changes, without a `repository`.
    replaces: str | None = None  # A path that the stage deletes, and that must go first.
    is_declined: Callable[[], bool] | None = None  # After `send`: the host has kept its own.
    contents: Callable[[], tuple[bytes | None, bytes | None]] | None = None  # Old and new.
    story: Callable[[Wanted], Iterable[str]] | None = None  # In place of contents.


def _action(old: object, new: object) -> Action:
    return "deleted" if new is None else "added" if old is None else "changed"


def _host_has(checkout: Checkout, ref: str) -> bool:
    return checkout.git[HOST_SIDE].attempt("show-ref", "--verify", "-q", ref) is not None


def _changed_settings(host: Values, changes: Changes, _: Wanted) -> Iterator[str]:
    for key, values in changes.items():
        yield from (f"-{key} = {value}" for value in host.get(key, ()))
        yield from (f"+{key} = {value}" for value in values or ())


def is_waiting(store: str) -> bool:
    return os.path.exists(f"{store}/{setup.WAITING}")


def branch(store: str, workspace: str) -> str | None:
    """What the workspace's private repository has checked out, as of the last look."""
    given, git_dir = Setup.of(store), layout.git_dir_of(workspace)
    if given is None or git_dir is None:
        return None
    place = Place(given, layout.common_dir_of(git_dir), git_dir)
    head = setup.load(f"{place.records}/past.json").get("head")
    return refs.branch_name(refs.short(head)) if head else None


def hints_for_discard(store: str) -> list[str]:
    """How to get back the files that a sparse checkout has removed.

    A stage whose index still waits has not been applied, so the host has all its files.
    """
    pasts = map(setup.load, glob.glob(f"{glob.escape(store)}/records/*/past.json"))
    return [
        f"to have the files of your own checkout again, run `{command}`"
        for past in pasts
        if (command := past.get("sparse_way_back")) and not past.get("index_waiting")
    ]


class Review:
    def __init__(self, given: Setup, *, is_closed: bool) -> None:
        """It first takes the look that a jail which is open, or was killed, has not."""
        self.told: list[str] = []
        self._setup, self._new, self._is_closed = given, dict[str, str](), is_closed
        if not (given.is_staged or given.is_in_place):
            raise StageError(f"{given.workspace} is no longer the directory that those jails had")
        if finished := recovery.finish(given.store, self.told.append):
            self._trees = finished
            return
        self._trees = Trees(given, Ways(inward=False, outward=False), self.told.append)
        if gone := self._trees.missing_tree:
            raise StageError(f"{gone} is gone; if you have moved it, move it back")
        with self._trees.turn():
            if is_closed:
                repair.repair(self._trees)
            self._trees.look(None, is_between_commands=False, is_quiet=False)

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self._setup.workspace}/")

    def _in(self, repository: PrivateRepository, name: str) -> str:
        top = min(repository.work_trees.values(), key=len)
        return self._name(f"{top}/.git/{name}")

    # Listing

    @property
    def held_directories(self) -> list[str]:
        return [*map(self._name, self._trees.held.present)]

    def items(self) -> Iterator[Item]:
        for held in self._trees.held.present.values():
            yield from self._files(held, partial(os.path.join, self._name(f"{held.host.top}/")))
        unread = self._trees.unread() if self._is_closed else {}
        yield from map(self._unread, unread, unread.values())
        for repository in self._trees.repositories:
            if (
                repository.has_begun
                and repository.work_trees
                and repository.place.path not in unread
            ):
                for held in repository.held:
                    yield from self._files(held, partial(self._in, repository))
                yield from self._settings(repository)
                for name in () if self._setup.is_staged else repository.strays():
                    yield Item(self._in(repository, name), "added", mode=0)
                for checkout in repository.checkouts:
                    yield from self._refs(repository, checkout)
                    yield from self._rest(repository, checkout)
                    yield from self._worktree_settings(repository, checkout)

    def _unread(self, repository: str, cause: str) -> Item:
        """It cannot be applied, and so keeps the stage with its commits."""
        why = f"jail cannot read the stage's commits: {cause}"

        def fail() -> None:
            raise JailError(why)

        return Item(self._name(f"{repository}/refs"), "changed", send=fail, story=lambda _: [why])

    def _files(self, held: Held, name: Callable[[str], str]) -> Iterator[Item]:
        for change in held.waiting():
            path, old, new = change.path, held.host.stat(change.path), change.found
            yield Item(
                name(path),
                _action(old, new),
                mode=found.st_mode if (found := new or old) else 0,
                old_mode=old.st_mode if old and new else None,
                send=partial(held.send, change, self._setup),
                is_held=True,
                version=change.version,
                is_conflict=change.is_conflict,
                file=f"{held.host.top}/{path}",
                contents=partial(held.contents, change),
            )

    def _settings(self, repository: PrivateRepository) -> Iterator[Item]:
        config = repository.config
        if not (waiting := config.waiting):
            return

        story = partial(_changed_settings, config.host, waiting)
        file = f"{repository.place.path}/config"
        item = Item(self._in(repository, "config"), "changed", story=story, file=file)
        is_inert = all(config.may_cross(key, waiting[key], config.host) for key in waiting)
        if is_inert and not any(map(is_of_a_remote, waiting)):
            yield item._replace(repository=repository.place.path)
        else:
            yield item._replace(is_held=True, send=partial(config.send, waiting))

    def _worktree_settings(
        self, repository: PrivateRepository, checkout: Checkout
    ) -> Iterator[Item]:
        own = WorktreeSettings(checkout, repository.config)
        if checkout.work_tree and own.waiting:
            yield Item(
                self._name(f"{checkout.work_tree}/.git/{OWN_SETTINGS}"),
                "changed",
                send=partial(own.send_settings, own.waiting),
                is_held=True,
                file=f"{checkout.place.path}/{OWN_SETTINGS}",
                story=partial(_changed_settings, own.host_values, own.waiting),
            )
        if checkout.work_tree and checkout.past.get("sparse_waiting"):
            old, new = own.hosts(), own.jails()
            yield Item(
                self._name(f"{checkout.work_tree}/.git/{PATTERNS}"),
                "changed",
                send=partial(own.send, new),
                is_held=True,
                version=new.version,
                work_tree=checkout.work_tree,
                contents=lambda: (old.text, new.text),
            )

    def _refs(self, repository: PrivateRepository, checkout: Checkout) -> Iterator[Item]:
        for name, (old, new) in checkout.past.get("refs_waiting", {}).items():
            is_own = checkout.work_tree and not checkout.is_main and "/" not in name
            path = (
                self._name(f"{checkout.work_tree}/.git/{name}")
                if is_own
                else self._in(repository, name)
            )
            story = partial(self._move, repository, old, new)
            item = Item(path, _action(old, new), version=f"{old} {new}", story=story)
            if refs.may_cross(name, new):
                is_declined = None if new else partial(_host_has, checkout, name)
                yield item._replace(repository=repository.place.path, is_declined=is_declined)
            else:
                yield item._replace(is_held=True, send=partial(self._send_ref, checkout, name))

    def _move(
        self, repository: PrivateRepository, old: str | None, new: str | None, wanted: Wanted
    ) -> Iterator[str]:
        yield f"{refs.short(old)} -> {refs.short(new)}"
        if new and refs.is_object(new):
            top = self._name(f"{min(repository.work_trees.values(), key=len)}/")
            yield from commits.arriving(repository, new, lambda path: wanted(top + path))

    def _rest(self, repository: PrivateRepository, checkout: Checkout) -> Iterator[Item]:
        def item(name: str, lines: list[str]) -> Item:
            more = [f"and {len(lines) - _MOST_NAMES} more"] if len(lines) > _MOST_NAMES else []
            return Item(
                self._name(f"{checkout.work_tree}/.git/{name}")
                if checkout.work_tree
                else self._in(repository, name),
                "changed",
                repository=repository.place.path,
                story=lambda _: [*lines[:_MOST_NAMES], *more],
            )

        if paths := checkout.past.get("index_waiting"):
            yield item("index", [f"another entry for {path}" for path in paths])
        if stashes := checkout.past.get("stashes_waiting"):
            lines = [
                f"{refs.short(commit)} {stashes[commit] or 'is dropped'}" for commit in stashes
            ]
            yield item("refs/stash", lines)
        if name := checkout.past.get("operation_waiting"):
            yield item(name, ["a merge, rebase or the like has begun, moved on or ended"])

    def new_repository(self, path: str, source: str) -> Item:
        """A `.git` that a command made among a stage's files, at `source`."""
        top = os.path.dirname(f"{self._setup.workspace}/{path}")
        self._new[top] = source
        item = Item(path, "added", repository=top, send=partial(self._remake, top))
        if HOST.kind(source) == "directory":
            story = partial(commits.of_new_repository, self._setup, source)
            return item._replace(mode=stat.S_IFDIR | 0o755, story=story)
        # A worktree or a submodule, whose git directory lies in the repository around it.
        nearest = self._trees.checkout_of(top)
        return item._replace(repository=self._repository_of(nearest) if nearest else top)

    def pair_with_deletion(self, item: Item, deleted: Container[str]) -> Item:
        """If the stage has moved a worktree, its new `.git` takes the place of a deleted one."""
        top = os.path.dirname(f"{self._setup.workspace}/{item.path}")
        git_dir = self._setup.on_host(layout.pointer(self._new[top], b"gitdir: ") or "", top)
        for checkout in self._trees.checkouts:
            old = self._name(f"{checkout.work_tree}/.git")
            if checkout.place.path == git_dir and old in deleted:
                if self._is_closed:  # An `apply` may delete the old one, and leave this for later.
                    atomic.write(checkout.place.moved_mark, b"")
                return item._replace(replaces=old)
        return item

    def _repository_of(self, checkout: Checkout) -> str:
        return next(r.place.path for r in self._trees.repositories if checkout in r.checkouts)

    def recorded_paths(self) -> dict[str, str]:
        """The files whose index entries would change, each with its repository."""
        return {
            self._name(f"{checkout.work_tree}/{path}"): self._repository_of(checkout)
            for checkout in self._trees.checkouts
            for path in checkout.past.get("index_waiting", ())
        }

    def work_trees(self, items: Collection[Item]) -> list[str]:
        """Those whose refs, index or sparse patterns would change."""
        chosen = {item.repository for item in items}
        repositories = (each for each in self._trees.repositories if each.place.path in chosen)
        tops = [top for each in repositories for top in each.work_trees.values()]
        return [*dict.fromkeys([*tops, *(item.work_tree for item in items if item.work_tree)])]

    def first_version(self, path: str) -> bytes | None:
        """A file as the commit has it that was checked out when the stage began."""
        file = f"{self._setup.workspace}/{path}"
        nearest = self._trees.checkout_of(file)
        with contextlib.suppress(JailError):
            if nearest and (commit := nearest.past.get("first_commit")):
                name = os.path.relpath(file, nearest.work_tree)
                return nearest.git[HOST_SIDE]("cat-file", "blob", f"{commit}:{name}")
        return None

    # Acting

    def _remake(self, top: str) -> None:
        was_there = HOST.stat(f"{top}/.git")
        try:
            if not self._trees.survey.remake(top, self._new[top], 0, True):
                raise JailError("jail could not make a clean one in its place")
        except (JailError, OSError):
            if not was_there:  # Or the next `apply` would take this for the user's.
                HOST.remove(f"{top}/.git")
            raise
        HOST.remove(self._new[top])

    def _send_ref(self, checkout: Checkout, name: str) -> None:
        old, new = checkout.past["refs_waiting"][name]
        checkout.repository.bring([new] if refs.is_object(new) else [])
        before = {name: old} if old else {}
        for _, error in refs.change(checkout.git[HOST_SIDE], before, {name: new}, "jail: apply"):
            raise error

    def send(self, items: Collection[Item]) -> dict[str, str]:
        """Returns why, by path, for those that have not crossed."""
        trees, failed = self._trees, {}
        with trees.turn():
            for item in sorted(
                items, key=lambda item: (item.action != "deleted", not item.replaces)
            ):
                try:
                    if item.send:
                        item.send()
                except (JailError, OSError) as error:
                    failed[item.path] = str(error)
            trees.look(None, is_between_commands=False, is_quiet=False)
            chosen = {item.repository for item in items}
            for each in list(trees.repositories):
                if (is_new := self._is_new(each, items)) or each.place.path in chosen:
                    is_new_clone = is_new and each.is_jails
                    each.keeps_remotes_back = self._setup.is_staged and not is_new_clone
                    trees.sync(each, Ways(), is_between_commands=True)
            trees.note_waiting()
        together = {item.path for item in items if item.repository}
        left = {item.path for item in self.items() if item.repository and item.path in together}
        for each in trees.repositories:
            if each.place.path in chosen and each.is_pending:
                left.update(item.path for item in items if item.repository == each.place.path)
        return dict.fromkeys(left, "it has not crossed; apply again") | failed

    def _is_new(self, repository: PrivateRepository, items: Collection[Item]) -> bool:
        paths = {self._name(f"{top}/.git") for top in repository.work_trees.values()}
        return any(item.path in paths for item in items)

    def discard(self) -> None:
        """Give a live jail the host's version of all that it holds back."""
        with self._trees.turn():
            self.told += hints_for_discard(self._setup.store)
            for held in self._trees.all_held:
                held.discard()
            for repository in self._trees.repositories:
                repository.discard_own(keep_for_review=False)
            for checkout in self._trees.checkouts:
                waiting = checkout.past.get("refs_waiting", {})
                jail = {name: new for name, (_, new) in waiting.items() if new}
                hosts = {name: old for name, (old, _) in waiting.items()}
                dict(refs.change(checkout.git[JAIL_SIDE], jail, hosts, "jail: discard"))
            self._trees.look(None, is_between_commands=False, is_quiet=False)
