"""One look at a jail's writable trees: find repositories, let things cross, and keep the mounts."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Collection, Container, Iterator

from jail.errors import JailError
from jail.features.git.messages import Mount
from jail.features.git.storage import layout, lending, setup, url_logins, vetted, writers
from jail.features.git.storage.barred import BarredDirectories
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.held import Held
from jail.features.git.storage.held_directories import HeldDirectories
from jail.features.git.storage.layout import HOST, Place
from jail.features.git.storage.links import Links
from jail.features.git.storage.long_paths import LongPaths
from jail.features.git.storage.merging import Ways
from jail.features.git.storage.private import PrivateRepository
from jail.features.git.storage.running import ConfinedGit, Git, GitError
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.submodules import Submodules
from jail.features.git.storage.survey import Paused, Survey
from jail.features.git.storage.writers import Suspects, Writer
from jail.linux import locks
from jail.plan import walk
from jail.plan.rules import ancestors, within

_OUT_OF_SIGHT = "is gone, is not checked out, or was read-only in the stage's last jail"


def _is_shown_by_git(name: str) -> bool:
    """Whether a private repository would show what is at this path of the host's."""
    return name.split("/")[0] in (
        "objects",
        "lfs",
        "refs",
        "packed-refs",
        "reftable",
        "logs",
        "index",
    )


class Trees:
    """`mount` is given the mounts that the jail should have, by the host's paths."""

    def __init__(
        self,
        given: Setup,
        ways: Ways,
        tell: Callable[[str], None],
        mount: Callable[[dict[Mount, object]], None] | None = None,
        paused: Paused = lambda: contextlib.nullcontext(lambda _: False),
    ) -> None:
        self.setup, self.ways, self._tell, self._mount = given, ways, tell, mount
        self.own: Writer | None = None  # While this jail's commands may have written unseen.
        self.marker = ""  # The file that tells other jails so.
        # The part takes what is in these two.
        self.waiting: list[str] = []  # What has begun to wait for `jail apply`.
        self.sent: list[tuple[str, str]] = []  # Each setting that has crossed, after its file.
        self.have_settings_changed = False  # On the host.
        self.walk = walk.shared(given.state_dir, given.trees)
        self.walked_since: float | None = None  # For the next look, a walk since then will do.
        self.is_blind = False  # Whether a command can write where no watch would hear it.
        self.while_opened_up: Callable[[], None] = lambda: None
        self._paused = paused
        self.survey = Survey(given, tell, self._make, self._cover_fresh, self._mount_now, paused)
        self.held = HeldDirectories(given, tell, self._mount_now, paused, is_owner=bool(mount))
        self._submodules = Submodules(given, self.survey, self._mount_now, paused)
        self._links = Links(given, self.walk, tell)
        self._long_paths = LongPaths(given, self.walk, tell)
        self._unusable: set[str] = set()  # The jail has these read-only, as it can have no copy.

    @property
    def repositories(self) -> Collection[PrivateRepository]:
        return self.survey.repositories.values()

    @property
    def checkouts(self) -> list[Checkout]:
        """Those with a work tree that the jail writes."""
        return [c for each in self.repositories for c in each.checkouts if c.work_tree]

    @property
    def all_held(self) -> list[Held]:
        in_repositories = (
            held for each in self.repositories if each.has_begun for held in each.held
        )
        return [*self.held.present.values(), *in_repositories]

    @property
    def missing_tree(self) -> str | None:
        return next((tree for tree in self.setup.trees if not os.path.isdir(tree)), None)

    def _make(self, place: Place) -> PrivateRepository:
        return PrivateRepository(place, self._tell, self._submodules.admit, self._lent)

    def _lent(self) -> dict[str, str]:
        return dict(item for each in self.repositories for item in each.borrowed.items())

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Jails, and threads, that share the store take turns."""
        os.makedirs(records := f"{self.setup.store}/records", 0o700, exist_ok=True)
        with locks.Lock(records) as lock:
            fcntl.flock(lock.fd, fcntl.LOCK_EX)
            yield

    @property
    def is_pending(self) -> bool:
        """Whether to look again soon, though nothing changes."""
        unsettled = (HOST.kind(p) == "directory" and HOST.names(p) for p in self.survey.unsettled)
        is_waiting = self.survey.awaits_another_jail or any(unsettled)
        return is_waiting or any(each.is_pending for each in self.repositories)

    @property
    def closely_watched(self) -> set[str]:
        """Where the content of files counts too, and not only their names."""
        bare = (f"{path}{name}" for path in self.walk.bare for name in ("", "/hooks"))
        held = (path for each in self.held.present.values() for path in each.directories)
        own = (path for each in self.repositories for path in each.directories)
        return {
            *self.walk.work_trees,
            *self.survey.unsettled,
            *self.survey.incomplete,
            *bare,
            *held,
            *own,
        }

    def hide(self, paths: list[str]) -> list[str]:
        """Returns those of these covers that have come since the last call."""
        self.setup.hidden.extend(new := sorted(set(paths).difference(self.setup.hidden)))
        return new

    def look(
        self, changed: Collection[str] | None, *, is_between_commands: bool, is_quiet: bool
    ) -> None:
        """Call in a `turn`. `changed` has the directories that may have; None stands for all."""
        self.walk.refresh(changed, since=self.walked_since)
        self.walked_since = None
        with BarredDirectories(self.setup, self.walk, self._paused, may_give_up=True) as barred:
            barred.open()
            self._look(
                None if barred.has_found_any else changed, is_between_commands, is_quiet, barred
            )
            self.is_blind = barred.has_found_any
            if self.is_blind:
                self.while_opened_up()

    def _look(
        self,
        changed: Collection[str] | None,
        is_between_commands: bool,
        is_quiet: bool,
        barred: BarredDirectories,
    ) -> None:
        is_live, suspects = not self.setup.is_staged, self._suspects
        if is_between_commands and is_live:
            has_moved = self._remove_emptied_clones()
            if (is_quiet and self._submodules.hand_over()) or has_moved:
                self.walk.refresh()
                changed = None
        to_take_in = self.held.about_to_take_in(self.walk.work_trees, suspects) if is_live else ()
        self._vet(suspects, is_quiet, barred, but_for=to_take_in)
        self.walk.save(self.setup.state_dir)
        if is_quiet and is_between_commands:
            self.survey.check_exposed()
            for path in self.walk.bare if is_live else ():
                self._give_own_objects(path)
        for each in list(self.repositories):
            if changed is None or each.is_pending or not each.directories.isdisjoint(changed):
                self.sync(each, self.ways, is_between_commands)
                if is_between_commands and any(c.is_pending for c in each.checkouts):
                    self.sync(each, self.ways, is_between_commands)  # Another git overtook it.
        if is_live:
            heads = [checkout.host_refs for checkout in self.checkouts]
            self.waiting += self.held.sync(suspects, self._is_history, heads, is_quiet=is_quiet)
        if to_take_in:  # Any that could not be taken in is still on the host.
            barred.search_again()
            self._vet(suspects, is_quiet, barred, but_for=())
        self._submodules.admitted.clear()
        self._mount_now()
        self.note_waiting()

    def _vet(
        self, suspects: Suspects, is_quiet: bool, barred: BarredDirectories, but_for: Container[str]
    ) -> None:
        """Leave nothing that a command made and that the host's git would obey."""
        is_live = not self.setup.is_staged
        while True:
            tops = [top for top in self.walk.work_trees if top not in but_for]
            bare = self.walk.bare if is_live else []
            has_renamed = self.survey.update(tops, bare, suspects, is_quiet=is_quiet)
            if not (has_renamed or (is_live and self._long_paths.shorten(suspects))):
                break
            barred.pause_commands()  # Or one could keep this going, and the rest of a look waiting.
            barred.search_again()
        if is_live:
            self._links.check(suspects)

    @contextlib.contextmanager
    def harmless_if_it_fails(self) -> Iterator[None]:
        """For the last look after a jail's commands. No other may come before the user runs git."""
        try:
            yield
        except Exception:
            if not self.setup.is_staged:
                self.set_aside_unvetted()
            raise

    def set_aside_unvetted(self, is_known: Callable[[str], bool] = lambda _: False) -> None:
        """`is_known` tells a work tree whose `.git` is sound, though it may be on no record."""
        found, suspects, has_renamed = self.walk, self._suspects, True
        with BarredDirectories(self.setup, found, self._paused, may_give_up=False) as barred:
            while has_renamed:
                barred.search_again()
                tops = [top for top in found.work_trees if not is_known(top)]
                has_renamed = self.survey.set_aside_unvetted(tops, found.bare, suspects)
                has_renamed |= self._long_paths.shorten(suspects)
            self._links.check(suspects)
            self.held.set_aside_unvetted(suspects)

    def _suspects(self) -> list[Writer]:
        found = writers.near(self.setup.state_dir, self.setup.trees)
        others = [
            each._replace(is_alive=True, is_own=True) if each.jails_file == self.marker else each
            for each in found
            if each.file != self.marker
        ]
        return [*others, self.own] if self.own else others

    def sync(self, repository: PrivateRepository, ways: Ways, is_between_commands: bool) -> None:
        path = repository.place.path
        try:
            if self.setup.git is None:
                raise JailError("no git that jail trusts is on PATH")
            if hidden := next(filter(_is_shown_by_git, self.setup.hidden_in(path)), None):
                raise JailError(f"{hidden} in it is hidden")
            uid = self.setup.owner[0] if self.setup.owner else os.getuid()
            if not repository.has_begun and os.lstat(path).st_uid != uid:
                # Git goes by safe.directory only for a repository that it finds by itself.
                Git(self.setup, next(iter(repository.work_trees.values()), path))("rev-parse")
            self.waiting += repository.sync(ways, is_between_commands=is_between_commands)
            self._unusable.discard(path)
        except (JailError, OSError, ValueError) as error:
            repository.why_unread = str(error)
            if not repository.has_begun or isinstance(error, lending.CannotBorrow):
                self._unusable.add(path)
                repository.is_pending = False
                self._tell(f"{path} is read-only in the jail: {error}")
            elif is_between_commands and not isinstance(error, FileExistsError):
                self._tell(f"{path} and the jail's copy differ: {error}; `jail apply` tries again")
        self.have_settings_changed |= repository.config.has_host_changed
        self.sent += ((f"{path}/config", key) for key in repository.config.sent)

    def note_waiting(self) -> None:
        """So that `jail stages` need not look into each store."""
        waits = any(held.has_waiting for held in self.all_held)
        waits |= any(each.has_waiting for each in self.repositories)
        if self.setup.is_staged:
            waits |= bool(self.unread() or self.missing_tree)
        else:
            waits |= any(each.strays() for each in self.repositories)
        self.setup.flag(setup.WAITING, waits)

    def unread(self) -> dict[str, str]:
        """The repositories where a stage may have work that the last look did not see, and why."""
        found = {e.place.path: e for e in self.repositories if e.has_begun and e.work_trees}
        record = f"{self.setup.store}/records/with-work.json"
        before = setup.load(record).get("paths", [])
        gone = [path for path in before if path not in found]
        now = sorted([*gone, *(p for p, e in found.items() if e.has_waiting or e.why_unread)])
        if now != before:
            setup.save(record, {"paths": now})
        unread = {path: each.why_unread for path, each in found.items() if each.why_unread}
        return unread | {path: f"{path} {_OUT_OF_SIGHT}" for path in gone}

    def checkout_of(self, path: str) -> Checkout | None:
        around = [
            each for each in self.checkouts if each.past and within(path, each.work_tree or "")
        ]
        return max(around, key=lambda each: len(each.work_tree or ""), default=None)

    def _is_history(self, path: str, content: bytes | None, mode: int) -> bool:
        if (nearest := self.checkout_of(path)) is None:
            return False
        history, git = nearest.repository.history, nearest.git[HOST_SIDE]
        name = os.path.relpath(path, nearest.work_tree)
        with contextlib.suppress(GitError):
            if not mode:
                return history.may_delete(git, name, path)
            return content is not None and history.is_users(git, name, content, mode)
        return False

    def _give_own_objects(self, bare: str) -> None:
        """A bare clone of a private repository borrows from a path that only jails have."""
        named = HOST.read(alternates := f"{bare}/{layout.ALTERNATES}", 1 << 16) or b""
        lenders = [each for each in self.repositories if each.place.borrowed.encode() in named]
        if lenders and self.survey.is_written_directly(bare):
            git = ConfinedGit(self.setup, bare, "", "", lenders[0].config.trusted, self._lent())
            try:
                git("repack", "-a", "-d", "-q", "-n")
                HOST.remove(alternates)
            except JailError as error:
                self._tell(f"{bare} lacks objects outside a jail ({error}); clone with --no-local")

    def _remove_emptied_clones(self) -> bool:
        """`rm -rf` of a clone that a jail made fails at the mount on `.git`. This finishes it."""
        clones = [each.place for each in self.repositories if each.is_jails]
        gitlinks, has_removed = self._submodules.gitlinks() if clones else set(), False
        for place in clones:
            top = os.path.dirname(place.path)
            is_own = self._is_removable(place.path, gitlinks) and HOST.stat(place.path)
            if is_own and HOST.names(top) == [".git"] and not place.private.names(""):
                HOST.copy(place.path, HOST, f"{self.setup.store}/broken/{time.time_ns()}")
                for path in (top, place.private_root, place.records):
                    HOST.remove(path)
                has_removed = True
        return has_removed

    # Mounts

    def _mount_now(self) -> None:
        if self._mount:
            self._mount(dict(self._mounts()))

    def _cover_fresh(self, fresh: str, private: str) -> None:
        if self._mount:
            cover = Mount(fresh, "write", self.setup.in_store(private))
            self._mount(dict(self._mounts()) | {cover: vetted.identity(fresh)})

    def _mounts(self) -> Iterator[tuple[Mount, object]]:
        """Each with what tells that its target has been replaced."""
        gitlinks, pinned = self._submodules.gitlinks(), set[str]()
        for each in self._covers(gitlinks):
            yield each, each.is_lent or vetted.identity(each.target)
            if not each.is_lent and not self._is_removable(each.target, gitlinks):
                pinned.update(ancestors(each.target))
        for path in self._long_paths.read_only:
            yield Mount(path, "protect"), vetted.identity(path)
        for directory in () if self.setup.is_staged else pinned:
            is_mount = directory in self.held.present or directory in self.setup.writable
            if self.setup.may_write(directory) and not is_mount:
                yield Mount(directory, "pin"), vetted.identity(directory)

    def _is_removable(self, dot_git: str, gitlinks: set[str]) -> bool:
        """A worktree or clone that a jail made is the jail's to move, unless it is a submodule."""
        top, name = os.path.split(dot_git)
        is_nested = name == ".git" and top not in self.setup.trees and top not in gitlinks
        return is_nested and bool(self.survey.record.get(dot_git).get("is_jails"))

    def _covers(self, gitlinks: set[str]) -> Iterator[Mount]:
        read_only = self._unusable | self.survey.incomplete
        roots = [each.place.root for each in self.repositories if each.place.root not in read_only]
        exposed = [path for path in read_only if not any(within(path, root) for root in roots)]
        if self.setup.outside and self.setup.outside not in self.survey.repositories:
            exposed.append(self.setup.outside)
        exposed = list(filter(HOST.stat, exposed))
        yield from (Mount(path, "protect") for path in exposed)
        usable = [each for each in self.repositories if each.place.path not in self._unusable]
        for place in (each.place for each in usable if each.place.path == each.place.root):
            yield Mount(place.root, "write", self.setup.in_store(place.private_root))
        borrowed = {path: source for each in usable for path, source in each.borrowed.items()}
        yield from lending.mounts(self.setup, [each.place for each in usable], borrowed)
        if not self.setup.is_staged:
            yield from self._covers_of_live_trees(gitlinks)
        # These come last, so that they lie on top of any other mount of the same file.
        for path in exposed:
            yield from url_logins.covers(self.setup, path, self._tell)
        for path in filter(self.survey.is_written_directly, self.walk.bare):
            # In a live tree, a command may still be making one that is on no record.
            if self.setup.is_staged or self.survey.record.get(path):
                yield from url_logins.covers(self.setup, path, self._tell, is_writable=True)

    def _covers_of_live_trees(self, gitlinks: set[str]) -> Iterator[Mount]:
        for dot_git in (f"{top}/.git" for top in self.survey.git_dirs):
            if HOST.kind(dot_git) != "directory" and not self._is_removable(dot_git, gitlinks):
                yield Mount(dot_git, "protect")
        yield from self._submodules.mounts()
        yield from self.held.mounts()
