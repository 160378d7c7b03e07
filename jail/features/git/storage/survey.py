"""Sorting what a search has found into private repositories, and remaking those of a jail's."""

import contextlib
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from jail.errors import JailError
from jail.features.git.storage import layout, vetted, vetting, writers
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.private import PrivateRepository
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.writers import Suspects, Writer
from jail.linux.tree import Tree
from jail.plan import untrusted, walk
from jail.plan.rules import within

# Whether a command of this jail may have one of these inodes open, or be in it.
MayBeOpen = Callable[[list[int]], bool]
Paused = Callable[[], AbstractContextManager[MayBeOpen]]  # Within it, commands stand still.

_GRACE = 0.3  # Seconds in which a script can still remove a repository that it needed briefly.


class Survey:
    def __init__(
        self,
        given: Setup,
        tell: Callable[[str], None],
        make: Callable[[Place], PrivateRepository],
        cover: Callable[[str, str], None],
        mount_now: Callable[[], None],
        paused: Paused,
    ) -> None:
        self._mount_now, self._paused = mount_now, paused
        self._setup, self._tell, self._make, self._cover = given, tell, make, cover
        self.record = vetted.Record(given.state_dir, given.name_in_store)
        self.git_dirs: dict[str, str] = {}  # By work tree, for each `.git` that is vetted.
        self.repositories: dict[str, PrivateRepository] = {}  # By common directory.
        self.unsettled: set[str] = set()  # The `.git` directories to look at again.
        self.incomplete: set[str] = set()  # The user's that are no repository, or not yet.
        self._seen: dict[str, object] = {}  # The identity of each, as it was when it was vetted.
        self._pointers: dict[str, object] = {}  # The path in each that a command could change.
        self._exposed: set[str] = set()
        self._due: dict[str, float] = {}  # When the grace of each new `.git` ends.
        self._in_grace: set[str] = set()  # The new `.git`s that this update left to their grace.
        self.awaits_another_jail = False
        self._has_renamed = False
        self._at_work: list[Writer] = []  # The jails that may be, as of the last new `.git`.

    @property
    def _has_company(self) -> bool:
        return not all(each.is_own for each in self._at_work)

    def update(
        self, work_trees: list[str], bare: list[str], suspects: Suspects, *, is_quiet: bool
    ) -> bool:
        """`is_quiet` says that this jail has no process. True if it has renamed anything."""
        self.unsettled, self.incomplete, self._has_renamed = set(), set(), False
        self.awaits_another_jail, self._in_grace = False, set()
        self.git_dirs = {top: self.git_dirs[top] for top in work_trees if top in self.git_dirs}
        self._follow_moves(work_trees)
        for top in work_trees:  # Parents first, so a submodule finds its repository.
            now = vetted.identity(dot_git := f"{top}/.git")
            is_as_seen = now == self._seen.get(dot_git) and vetted.points_to(
                dot_git, self._pointers.get(dot_git)
            )
            if now and not is_as_seen and self._setup.may_write(dot_git):
                self.git_dirs.pop(top, None)
                self._vet(top, now, writers.of(suspects(), dot_git), is_quiet)
        self._gather()
        for path in filter(self.is_written_directly, bare):
            self._vet_bare(path, suspects)
        return self._has_renamed

    def has_seen(self, identity: str | None) -> bool:
        """Whether it has vetted that `.git`, at whichever path."""
        return identity is not None and identity in self._seen.values()

    def is_written_directly(self, git_dir: str) -> bool:
        """A private repository covers its worktrees' git directories too."""
        is_private = layout.common_dir_of(git_dir) in self.repositories
        return self._setup.may_write(git_dir) and not is_private

    def _follow_moves(self, work_trees: list[str]) -> None:
        """A clone of a jail's that is moved keeps its private side, whose mount has moved along."""
        old = {
            self._seen.get(path): each.place
            for path, each in self.repositories.items()
            if each.is_jails and path == each.place.root
        }
        paths = (f"{top}/.git" for top in work_trees) if old else ()
        moves = [
            (old[now], Place(self._setup, path, path))
            for path in paths
            if (now := vetted.identity(path))
            and now in old
            and old[now].path != path
            and vetted.identity(old[now].path) != now
            and self._setup.may_write(path)
        ]
        if not moves or self._setup.is_staged:
            return
        with self._paused():
            facts = [self.record.get(before.path) for before, _ in moves]
            vetting.move_private_sides(moves)
            for _, place in moves:
                vetting.remove_locks_that_moved(place)
            for before, _ in moves:
                del self._seen[before.path]
                self.repositories = {
                    path: each
                    for path, each in self.repositories.items()
                    if each.place.root != before.root
                }
            for (_, place), known in zip(moves, facts, strict=True):
                self.record.add(
                    place.path, known.get("identity"), is_jails=True, obeyed=known.get("obeyed")
                )
                self._seen[place.path] = known.get("identity")
                self.git_dirs[os.path.dirname(place.path)] = place.path
            self._gather()
            moved = [
                each
                for each in self.repositories.values()
                if each.place.root in {p.root for _, p in moves}
            ]
            self._mount_now()
            for each in moved:
                each.borrow_again()

    def check_exposed(self) -> None:
        """Call while the jail has no process, as one may have reached these before their mounts."""
        while self._exposed:
            if os.path.isdir(path := self._exposed.pop()):
                self._disarm(path, self.record.get(path).get("obeyed"))

    def set_aside_unvetted(
        self, work_trees: list[str], bare: list[str], suspects: Suspects
    ) -> bool:
        """For when `update` has failed. True if it has renamed anything.

        It needs no room, since a command can fill the disk on purpose.
        """

        def is_unvetted(path: str) -> bool:
            is_left_to_us = bool(writers.of(writers.left_to_us(suspects()), path))
            return self._setup.may_write(path) and is_left_to_us and not self.record.has(path)

        self._has_renamed = False
        for dot_git in (f"{top}/.git" for top in work_trees):
            with contextlib.suppress(JailError, OSError):
                if is_unvetted(dot_git):
                    self._set_aside(dot_git, dot_git, "it could not be checked")
        for path in bare:
            with contextlib.suppress(JailError, OSError):
                if is_unvetted(path) and self.is_written_directly(path):
                    self._disarm(path, self.record.get(path).get("identity"))
        self.check_exposed()
        return self._has_renamed

    def _set_aside(self, source: str, dot_git: str, why: object) -> None:
        aside, self._has_renamed = vetting.set_aside(source), True
        self._tell(
            f"the host's git would obey {dot_git}, which a command may have made "
            f"({why}); it is now {aside}"
        )

    def _vet(self, top: str, now: str, suspects: list[Writer], is_quiet: bool) -> None:
        dot_git, is_own = f"{top}/.git", any(each.is_own for each in suspects)
        known = self.record.get(dot_git)
        self._seen.pop(dot_git, None)
        if known.get("identity") == now and vetted.points_to(dot_git, known.get("names")):
            if is_own and known.get("is_jails"):  # Another jail has made it afresh.
                self._exposed.add(dot_git)
            if self.record.was_open_to_the_killed(dot_git, suspects):
                self._disarm(dot_git, known.get("obeyed"))
        elif not suspects and known.get("suspect") != now:
            self.record.add(dot_git, now)
        else:
            self._at_work = [each for each in suspects if each.is_alive]
            since = min((each.since_ns for each in suspects), default=time.time_ns())
            if self._setup.is_staged or (
                not is_own and suspects and all(e.is_alive for e in suspects)
            ):
                self.unsettled.add(dot_git)  # The jail that may have made it will see to it.
                self.awaits_another_jail = True
                return
            if not self.remake_or_set_aside(top, dot_git, since, is_quiet):
                if dot_git in self.unsettled and known.get("suspect") != now:
                    self.record.add(dot_git, None, suspect=now)
                return
        self._take_as_vetted(top)

    def _take_as_vetted(self, top: str) -> None:
        """By the record, since a command may have changed it again."""
        known, git_dir = self.record.get(dot_git := f"{top}/.git"), layout.git_dir_of(top)
        if git_dir and git_dir != known.get("git_dir", git_dir):
            self.record.add(dot_git, None)
            self.unsettled.add(dot_git)
            return
        self._seen[dot_git], self._pointers[dot_git] = known.get("identity"), known.get("names")
        if git_dir:
            self.git_dirs[top] = git_dir
        elif HOST.kind(dot_git) == "directory":
            del self._seen[dot_git]
            if HOST.names(dot_git):
                self.incomplete.add(dot_git)
            else:  # A jail could still fill it.
                self.record.add(dot_git, None)
                self.unsettled.add(dot_git)

    def _gather(self) -> None:
        tops = layout.by_repository(self.git_dirs)
        commons = {
            common
            for common in filter(self._setup.may_write, tops)
            if common in self.repositories
            or layout.may_be_covered(common, tops[common], self._setup.workspace)
        }
        commons.update(*map(layout.module_git_dirs, untrusted.outermost(commons)))
        before = {common: each.work_trees for common, each in self.repositories.items()}
        roots, known, self.repositories = untrusted.outermost(commons), self.repositories, {}
        for common in sorted(commons):
            place = Place(self._setup, next(root for root in roots if within(common, root)), common)
            is_known = common in known and known[common].place == place
            self.repositories[common] = known[common] if is_known else self._make(place)
            self.repositories[common].work_trees = {}
        for top, git_dir in self.git_dirs.items():
            if repository := self.repositories.get(layout.common_dir_of(git_dir)):
                repository.work_trees[git_dir] = top
        for common, repository in self.repositories.items():
            repository.is_pending |= repository.work_trees != before.get(common)

    def remake_or_set_aside(self, top: str, source: str, since_ns: int, is_quiet: bool) -> bool:
        try:
            return self.remake(top, source, since_ns, is_quiet)
        except (JailError, OSError) as error:
            if HOST.stat(source):
                self._set_aside(source, f"{top}/.git", error)
            return False

    def remake(self, top: str, source: str, since_ns: int, is_quiet: bool) -> bool:
        """Give the host a repository at `top`, from the `.git` at `source`. False if it is none."""
        if (content := HOST.read(source, 8)) is not None and not content.strip():
            if not is_quiet:  # Git is about to write it, or it is a marker such as uv leaves.
                self.unsettled.add(f"{top}/.git")
            return False
        if len(os.fsencode(top)) >= walk.LONGEST_USABLE:
            raise JailError("its path is too long")
        if HOST.kind(source) == "directory":
            return self._remake_directory(top, source, is_quiet)
        if (named := layout.pointer(source, b"gitdir: ")) is None:
            raise JailError("it is no pointer of git's")
        return self._remake_linked(top, source, named, since_ns, is_quiet)

    def _may_wait(self, git_dir: Tree, dot_git: str) -> bool:
        """A `git clone` has yet to learn its hash function, and removes its `.git` if it fails."""
        if vetting.is_only_begun(self._setup, git_dir):
            return True
        is_in_grace = time.monotonic() < self._due.setdefault(dot_git, time.monotonic() + _GRACE)
        if is_in_grace and not vetting.obeyed(self._setup, git_dir):
            self._in_grace.add(dot_git)
        return dot_git in self._in_grace

    def _remake_directory(self, top: str, source: str, is_quiet: bool) -> bool:
        dot_git, made = f"{top}/.git", Tree(source)
        is_in_use = source == dot_git and (not is_quiet or self._has_company)
        if not made.names("") or (is_in_use and self._may_wait(made, dot_git)):
            self.unsettled.add(dot_git)
            return False
        self._due.pop(dot_git, None)
        if not vetting.is_repository(made):
            raise JailError("it is no whole repository")
        if self._setup.git is None:
            raise JailError("the host has no git to make it afresh")
        place = Place(self._setup, dot_git, dot_git)
        with self._paused() as may_be_open, vetting.made_writable(top):
            if not made.stat("HEAD"):  # A command has just removed it.
                self.unsettled.add(dot_git)
                return False
            cover = partial(self._cover_fresh, dot_git, may_be_open)
            note = partial(self._note_fresh, dot_git)
            vetting.remake_directory(place, source, cover, note, is_in_use=is_in_use)
            self._adopt(place, top, is_in_use)
        return True

    def _cover_fresh(self, dot_git: str, may_be_open: MayBeOpen, fresh: str, private: str) -> None:
        """From now on, a command of this jail can reach `fresh` only if it has it open."""
        self._cover(fresh, private)
        if self._has_company or may_be_open([os.lstat(fresh).st_ino]):
            self._exposed.add(dot_git)

    def _note_fresh(self, dot_git: str, fresh: str) -> None:
        """Its hooks are from the user's template, unless a command could reach it meanwhile."""
        facts: dict[str, object] = {"is_jails": True, "git_dir": dot_git}
        if dot_git in self._exposed:
            facts["open_to"] = [each.jails_file for each in self._at_work]
        else:
            facts["obeyed"] = vetting.bare_identity(fresh)
        self.record.add(dot_git, vetted.identity(fresh), **facts)

    def add(self, place: Place, work_trees: dict[str, str]) -> PrivateRepository:
        """One that needs no vetting."""
        repository = self.repositories[place.path] = self._make(place)
        repository.work_trees = work_trees
        return repository

    def _adopt(self, place: Place, top: str, is_in_use: bool) -> None:
        repository = self.add(place, {place.path: top})
        if is_in_use:  # Git complains of an alternate that is not there yet.
            self._mount_now()
        repository.adopt()

    def _remake_linked(
        self, top: str, source: str, as_written: str, since_ns: int, is_quiet: bool
    ) -> bool:
        given, dot_git = self._setup, f"{top}/.git"
        git_dir = given.on_host(as_written, top)
        common = layout.common_dir_of(git_dir)
        is_in_new_clone = any(within(git_dir, path) for path in self._in_grace)
        if is_in_new_clone and not vetting.obeyed(given, Tree(common), may_name_work_tree=True):
            self.unsettled.add(dot_git)
            return False
        self._gather()
        outer = max(
            (path for path in self.repositories if within(git_dir, path)), key=len, default=None
        )
        if outer is None:  # Only the user can have made the other end name it, and only just now.
            back = HOST.stat(f"{git_dir}/{'gitdir' if common != git_dir else 'config'}")
            is_users = back and back.st_ctime_ns >= since_ns and not given.may_write(git_dir)
            if not is_users or vetting.work_tree_named_by(given, git_dir) != top:
                raise JailError(f"it names {git_dir}")
            facts = {"names": as_written, "git_dir": os.path.realpath(git_dir)}
            self.record.add(dot_git, vetted.identity(dot_git), **facts)
            return True
        place = self.repositories[outer].place._replace(path=git_dir)
        is_jails = not HOST.stat(git_dir) or vetted.is_linked_by_a_jail(place)
        if not HOST.stat(git_dir):
            if not self._make_linked(place, outer, top, is_quiet):
                return False
        elif vetting.work_tree_named_by(given, git_dir) != top:
            if common == git_dir:
                is_free = git_dir in self.repositories and git_dir != place.root
            else:
                is_free = is_jails or os.path.exists(place.moved_mark)
            users = (each for each, used in self.git_dirs.items() if used == git_dir)
            if not is_free or any(HOST.stat(f"{each}/.git") for each in users):
                raise JailError(f"it names {git_dir}, which belongs to another work tree")
            vetting.move_work_tree(place, top)
        # `git worktree move` needs the whole path. A relative one holds wherever the workspace is.
        names = git_dir if as_written == git_dir else os.path.relpath(git_dir, top)
        vetting.write_pointer(given, top, names)
        facts = {"names": names, "git_dir": git_dir}
        self.record.add(dot_git, vetted.identity(dot_git), is_jails=is_jails, **facts)
        return True

    def _make_linked(self, place: Place, outer: str, top: str, is_quiet: bool) -> bool:
        is_worktree = layout.common_dir_of(place.path) == outer
        containers = [outer, *layout.linked_git_dirs(outer)]
        is_module = any(place.path.startswith(f"{each}/modules/") for each in containers)
        is_there = (
            place.private.kind("HEAD") == "file"
            if is_worktree
            else vetting.is_repository(place.private)
        )
        if not is_there and not is_quiet:
            self.unsettled.add(f"{top}/.git")
            return False
        if not is_there or not (
            is_worktree or (is_module and layout.common_dir_of(place.path) == place.path)
        ):
            raise JailError(f"it names {place.path}")
        # Git is not done until it has checked out. On the host, the pointer leads nowhere so far.
        if not is_quiet and not place.private.stat("index"):
            self.unsettled.add(f"{top}/.git")
            return False
        vetting.remake_linked(place, top)
        if is_worktree:
            repository = self.repositories[outer]
            repository.load()
            next(each for each in repository.checkouts if each.place == place).adopt()
        else:
            self._adopt(place, top, not is_quiet)
        return True

    def _disarm(self, path: str, known: object) -> None:
        for former, aside in vetting.disarm(self._setup, path, known).items():
            self._has_renamed = True
            self._tell(
                f"git in {path} would obey what a command may have put there, so jail renamed "
                f"that to {aside}; {vetting.how_to_accept(aside, former)}"
            )

    def _vet_bare(self, path: str, suspects: Suspects) -> None:
        """What a command may still be changing goes on no record, so each look checks it."""
        if (now := vetting.bare_identity(path)) == self._seen.get(path):
            return
        known = self.record.get(path).get("identity")
        if now != known:
            if writers.of(suspects(), path):
                self._disarm(path, known)
                return
            self.record.add(path, now)
        self._seen[path] = now
