"""The held directories of a live workspace: their copies, and their mount points on the host."""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from functools import partial

from jail.errors import JailError
from jail.features.git.messages import Mount
from jail.features.git.storage import hiding, setup, vetted, vetting, writers
from jail.features.git.storage.held import Held, Reviewer
from jail.features.git.storage.layout import HOST
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.survey import MayBeOpen, Paused
from jail.features.git.storage.taking_in import Intake
from jail.features.git.storage.writers import Suspects
from jail.linux.tree import Tree
from jail.plan.rules import within
from jail.policy import set_aside
from jail.policy.executed import KEEP, WORK_TREES


def _work_trees_in(held: str) -> str | None:
    """The directory of worktrees in that held directory, if it is the one that has them."""
    work_trees = f"{os.path.dirname(held)}/{WORK_TREES}"
    return work_trees if os.path.dirname(work_trees) == held else None


def _has_company(suspects: Suspects, path: str) -> bool:
    """Whether another jail's command may be running, of which this jail knows nothing."""
    return any(each.is_alive and not each.is_own for each in writers.of(suspects(), path))


class HeldDirectories:
    """`mount_now` gives the jail all that `mounts` lists."""

    def __init__(
        self,
        given: Setup,
        tell: Callable[[str], None],
        mount_now: Callable[[], None],
        paused: Paused,
        *,
        is_owner: bool,
    ) -> None:
        """Only a jail's owner knows all that is hidden by now, so no other process fills a copy."""
        self._paused, self._is_owner = paused, is_owner
        self._setup, self._tell, self._mount_now = given, tell, mount_now
        self._record = vetted.Record(given.state_dir, given.name_in_store)
        self.present: dict[str, Held] = {}
        self._intake = Intake(given, tell)
        self._seen: dict[str, str | None] = {}  # The identity of each at the last `sync`.
        self._exposed: set[str] = set()  # A command may have opened these before their mounts.
        self._unusable: set[str] = set()  # The jail has these read-only, as it can have no copy.

    def accept(self, paths: list[str]) -> None:
        """The user's settings have just named these, so they are taken as they are."""
        self._setup.held.extend(paths)
        for path in paths:
            self._seen[path] = vetted.identity(path)
            self._record.add(path, self._seen[path])

    def about_to_take_in(self, paths: list[str], suspects: Suspects) -> set[str]:
        """Those of `paths` that the next `sync` will move from the host into a copy."""
        prefixes, inside = tuple(self._setup.held), set[str]()
        for path in (path for path in paths if path.startswith(prefixes)):
            for held in (each for each in prefixes if within(path, each) and self._is_new(each)):
                is_never_held = within(path, f"{os.path.dirname(held)}/{WORK_TREES}")
                if not is_never_held and writers.of(writers.left_to_us(suspects()), held):
                    inside.add(path)
        return inside

    def _is_new(self, path: str) -> bool:
        return vetted.identity(path) is not None and not self._record.has(path)

    def sync(
        self, suspects: Suspects, needs_no_review: Reviewer, also: object, *, is_quiet: bool
    ) -> list[str]:
        """Returns the paths that have begun to wait. A quiet jail has no process."""
        waiting = []
        for path in self._setup.held:
            try:
                if held := self._find(path, suspects):
                    self.present[path] = held
                    if is_quiet and path in self._exposed:
                        self._take_in_again(held, path, suspects)
                    for name in self._setup.hidden_in(path):  # It may have come before its cover.
                        held.copy.remove(f"{held.name}/{name}")
                    waiting += held.sync(needs_no_review, also)
                    if (originals := self._intake.originals.pop(path, [])) and held.has_waiting:
                        self._tell(
                            f"{path} came while a command ran, so it is held for review; if you "
                            "made it, `jail apply` puts it back; its files are also in "
                            + " and ".join(originals)
                        )
                else:
                    self.present.pop(path, None)
            except (JailError, OSError) as error:
                self.present.pop(path, None)
                self._unusable.add(path)
                self._tell(f"{path} is read-only in the jail: {error}")
                if is_quiet:
                    self._set_aside_if_unvetted(path, suspects)
        if is_quiet:
            self._intake.clear_up(lambda path: _has_company(suspects, path))
        return waiting

    def set_aside_unvetted(self, suspects: Suspects) -> None:
        """In place of a `sync` that has not come about."""
        for path in self._setup.held:
            self._set_aside_if_unvetted(path, suspects)

    def _set_aside_if_unvetted(self, path: str, suspects: Suspects) -> None:
        is_exposed = path in self._exposed and HOST.stat(path)
        if is_exposed or (self._is_new(path) and writers.of(suspects(), path)):
            with contextlib.suppress(JailError, OSError):  # The others still need their turn.
                self._intake.leave(path, vetting.set_aside(path))
                self._exposed.discard(path)

    def _held(self, path: str) -> Held:
        given, (parent, name) = self._setup, os.path.split(path)
        os.makedirs(copy := f"{given.store}/held/{setup.name_for(parent)}", 0o711, exist_ok=True)
        named = (each[len(parent) + 1 :] for each in given.writable if each.startswith(f"{path}/"))
        left_out = {WORK_TREES, *given.hidden_in(parent), *named}
        record = f"{given.store}/records/held-{setup.name_for(path)}.json"
        sides = Tree(parent, given.owner), Tree(copy, given.owner)
        held = Held(*sides, name, record, left_out, partial(hiding.is_hidden, given))
        held.takes_new_files = self._is_owner
        return held

    def _find(self, path: str, suspects: Suspects) -> Held | None:
        """While the host's directory has no mount on it, a command must not be able to enter it."""
        held, found = self._held(path), vetted.identity(path)
        if found is None and os.path.exists(f"{held.copy.top}/{held.name}"):
            held.sync()  # The host has removed it, and a command may be about to make it again.
        is_needed = found is None and self._needs_mount_point(held, path)
        if not is_needed and found in (None, self._seen.get(path)):
            return self._with_copy(held, path) if found else None
        near = writers.of(suspects(), path)
        if any(each.is_own for each in near):
            return self._settle_and_mount(held, path, suspects, is_needed)
        if self._is_new(path) and near and not writers.left_to_us(near):
            return None  # The jail that may have made it knows what its commands have open.
        settled = self._settle(held, path, suspects, is_needed, lambda _: False)
        if settled and self._record.was_open_to_the_killed(path, near):
            self._take_in_again(held, path, suspects)
        return settled

    def _needs_mount_point(self, held: Held, path: str) -> bool:
        """Or the directory that `jail apply` makes would pass for a running command's."""
        has_parent = HOST.kind(held.host.top) == "directory"
        return has_parent and (path in self._setup.mount_points or any(held.waiting()))

    def _settle_and_mount(
        self, held: Held, path: str, suspects: Suspects, is_needed: bool
    ) -> Held | None:
        """For when a command of this jail may be running."""
        with self._paused() as may_be_open:
            self._exposed.add(path)
            if not self._settle(held, path, suspects, is_needed, may_be_open):
                self._exposed.discard(path)
                return None
            self.present[path] = held
            self._mount_now()
            is_open = may_be_open([os.lstat(path).st_ino])
            # Another jail may have made the mount point a while ago.
            self._take_in_again(held, path, suspects, is_open=is_open)
        return held

    def _settle(
        self, held: Held, path: str, suspects: Suspects, is_needed: bool, may_be_open: MayBeOpen
    ) -> Held | None:
        """A directory that has come while a command ran may be the command's, so it is moved in."""
        found = vetted.identity(path)
        is_new = found and self._record.get(path).get("identity") != found
        if is_new and writers.of(suspects(), path):
            with vetting.made_writable(held.host.top):
                found = self._take_in(held, path, suspects, may_be_open)
        elif found is None and is_needed:
            found = self._make_mount_point(held, path, suspects)
        elif is_new:
            self._record.add(path, found)
        self._seen[path] = found
        return self._with_copy(held, path) if found else None

    def _with_copy(self, held: Held, path: str) -> Held | None:
        if HOST.kind(path) != "directory":
            return None
        held.copy.make_directory(held.name)
        with contextlib.suppress(OSError):  # A command may have made the copy read-only.
            held.copy.make_directory(f"{held.name}/{KEEP}")
        return held

    def _make_mount_point(self, held: Held, path: str, suspects: Suspects) -> str | None:
        held.make_on_host(held.name)
        found = vetted.identity(path) if HOST.kind(path) == "directory" else None
        at_work = [each.jails_file for each in writers.of(suspects(), path) if each.is_alive]
        self._record.add(path, found, is_jails=True, open_to=at_work)
        return found

    def _take_in(
        self, held: Held, path: str, suspects: Suspects, may_be_open: MayBeOpen
    ) -> str | None:
        """Returns the identity of the mount point that takes its place."""
        aside = vetting.set_aside(path)
        if HOST.kind(aside) != "directory":
            self._intake.leave(path, aside)
            return None
        work_trees, moved_along = _work_trees_in(path), f"{aside}/{os.path.basename(WORK_TREES)}"
        vetting.open_directories(aside, [moved_along] if work_trees else [])
        held.sync()  # Or a file that the old directory had too would pass for deleted.
        held.start_afresh(trusts_the_past=True)
        held.copy.make_directory(held.name)
        held.copy.chmod(held.name, stat.S_IMODE(os.lstat(aside).st_mode))
        found = self._make_mount_point(held, path, suspects)
        if work_trees and HOST.kind(moved_along) == "directory":
            with vetting.made_writable(moved_along):
                HOST.rename(moved_along, work_trees)
        has_company = _has_company(suspects, path)
        self._intake.take(held, aside, lambda inodes: has_company or may_be_open(inodes))
        return found

    def _take_in_again(
        self, held: Held, path: str, suspects: Suspects, *, is_open: bool = False
    ) -> None:
        """All that the mount point has, since a command could write there, or still can."""
        work_trees = _work_trees_in(path)
        vetting.open_directories(path, [work_trees])
        if names := [name for name in HOST.names(path) if f"{path}/{name}" != work_trees]:
            held.start_afresh(trusts_the_past=False)
            with vetting.made_writable(held.host.top):
                held.host.make_directory(aside := f"{held.name}{set_aside.SUFFIX}-{time.time_ns()}")
                for name in names:
                    held.host.rename(f"{held.name}/{name}", f"{aside}/{name}")
                self._intake.take(held, f"{held.host.top}/{aside}", lambda _: False)
        if not is_open:
            self._exposed.discard(path)
            self._record.close_to(path, writers.left_to_us(suspects()))

    def remove_mount_points(self) -> None:
        """Call once no jail has the workspace. Only an empty directory goes."""
        held = self._setup.held
        for path in (*filter(None, map(_work_trees_in, held)), *held):
            if self._record.is_made_by_jail(path):
                with contextlib.suppress(OSError):
                    os.rmdir(path)

    def mounts(self) -> Iterator[Mount]:
        yield from (Mount(path, "protect") for path in self._unusable if HOST.stat(path))
        for path, held in self.present.items():
            yield Mount(path, "write", self._setup.in_store(f"{held.copy.top}/{held.name}"))
            yield from self._passed_through(path, held)

    def _passed_through(self, path: str, held: Held) -> Iterator[Mount]:
        """What the profile names inside a held directory is the host's own, as the profile says."""
        given = self._setup
        named = (p for p in given.writable if p.startswith(f"{path}/") and p not in given.hidden)
        inside = {each: given.writable[each] for each in named}
        if work_trees := _work_trees_in(path):
            if HOST.kind(work_trees) != "directory":
                Tree("", given.owner).make_directory(work_trees)
                self._record.add(work_trees, vetted.identity(work_trees), is_jails=True)
            inside[work_trees] = True
        for each, may_write in inside.items():
            name = each[len(held.host.top) + 1 :]
            if (found := held.host.stat(name)) and stat.S_ISDIR(found.st_mode):
                held.copy.make_directory(name)
            elif found and not held.copy.stat(name):
                held.copy.write(name, b"")
            yield Mount(each, "write" if may_write else "read", each)
