"""The owner's side of git: when to look at the trees, and what to tell the user."""

import contextlib
import fcntl
import os
import shlex
import threading
import time
from collections.abc import Iterator
from functools import partial

from jail.errors import JailError, SetupError, host_failures
from jail.features.covers.owner.part import Covers
from jail.features.git.messages import Mount
from jail.features.git.owner.mounting import Mounts
from jail.features.git.owner.moving import OpenedTrees
from jail.features.git.owner.noticing import Noticed
from jail.features.git.plan.planning import Explanations, PlannedGit
from jail.features.git.storage import recovery, repair, setup, writers
from jail.features.git.storage.merging import Ways
from jail.features.git.storage.needed_files import Needed
from jail.features.git.storage.private import PrivateRepository
from jail.features.git.storage.setup import Setup
from jail.features.git.storage.trees import Trees
from jail.linux import locks
from jail.linux.opener import Opener
from jail.owner import plans
from jail.owner.guard import Guard
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening, Part
from jail.owner.watching import Watch
from jail.plan.rules import within
from jail.policy.options import Request
from jail.protocol.launcher import JailEnded
from jail.text import printable

_GIT_FAILED = 128
_MOST_WARNINGS, _MOST_NAMES = 20, 6
_JUST_NOW = 0.1
_TIME_TO_WRITE = 1.0  # Seconds in which a client may still be writing a file that it has opened.


class PrivateRepositories(Part):
    def __init__(self, opening: Opening) -> None:
        self._opening, self._plan, self._log = opening, opening.plan, opening.log
        self._planned = opening.plan.facts[PlannedGit]
        self.can_wait = not self._planned.setups
        self._covers = next(part for part in opening.parts if isinstance(part, Covers))
        self._trees: list[Trees] = []
        self._mounts: list[Mounts] = []
        self._held_open = contextlib.ExitStack()
        self._lock, self._opener = threading.RLock(), Opener()
        self._watch: Watch | None = None
        self._marker: locks.Lock | None = None
        self._marker_pid = os.getpid()  # Of the process that it belongs to.
        self._used_at, self._is_closed = 0.0, False
        self._is_just_built, self._cover_count = True, 0
        self._opened = OpenedTrees()
        self._warnings: list[str] = []
        self._said: set[str] = set()
        self._noticed = Noticed(opening.plan)

    def start(self, launcher: Launcher) -> None:
        self._launcher, self._stage = launcher, launcher.supplied.upper_directory
        if not self._planned.setups:
            return
        launcher.track_uses()
        self._finish_for_the_killed()
        for given in self._planned.setups:
            if given.is_staged:
                given = self._in_stage(given)
            else:  # Not in the plan, which is kept while a workspace is replaced by one like it.
                birth, (stores, name) = setup.birth_of(given.workspace), os.path.split(given.store)
                given = given._replace(birth=birth, store=f"{stores}/{setup.name_for(name, birth)}")
                if birth:
                    self._opened.open(given)
            self._open(given)
        for _ in range(3):
            self._look(is_between_commands=True, everything=True)
            if not any(mounts.has_missed for mounts in self._mounts):
                break
        if self.failure:
            raise SetupError(self.failure)
        for mounts in self._mounts:
            mounts.introduce()
        self._watch = Watch(self._look_meanwhile, self._end_jail)
        self._covers.on_new_covers = partial(self._watch.soon, 0)

    def _in_stage(self, given: Setup) -> Setup:
        """A stage of format 1 or 2 can have a `.git` among its files. Such a one goes on there."""
        tops = (top for top in self._planned.work_trees if within(top, given.workspace))
        upper = {top: f"{self._stage}/upper{top.removeprefix(given.workspace)}" for top in tops}
        among_files = {f"{top}/.git": False for top in upper if os.path.isdir(f"{upper[top]}/.git")}
        store = os.path.realpath(f"{self._stage}/git")
        return given._replace(store=store, writable=given.writable | among_files)

    def _finish_for_the_killed(self) -> None:
        trees = [tree for given in self._planned.setups for tree in given.trees]
        dead = (
            each
            for each in writers.near(self._planned.setups[0].state_dir, trees)
            if not each.is_alive
        )
        for writer in dead:
            recovery.finish(writer.store, self._tell)
            with contextlib.suppress(FileNotFoundError):
                if not writer.is_forked_worker or not os.path.isdir(writer.store):
                    os.unlink(writer.file)

    def _open(self, given: Setup) -> None:
        os.makedirs(f"{given.state_dir}/repositories/stores", 0o700, exist_ok=True)
        for directory in (given.store, f"{given.store}/git", f"{given.store}/held"):
            os.makedirs(directory, 0o711, exist_ok=True)
        given = given._replace(held=list(given.held), hidden=list(given.hidden))  # They can grow.
        marker = f"{writers.directory(given.state_dir)}/{self._opening.jail_id}"
        mounts = Mounts(self._plan, given.store, "" if given.is_staged else marker, self._launcher)
        self._mounts.append(mounts)

        def mount(wanted: dict[Mount, object]) -> None:
            self._mount(trees, mounts, wanted)

        trees = Trees(given, Ways(outward=not given.is_staged), self._tell, mount, mounts.paused)
        trees.walked_since = self._opening.began
        trees.marker = marker
        with trees.turn():
            if given.is_staged:
                repair.repair(trees)
            for directory in (given.store, recovery.users_of(given)):
                self._held_open.enter_context(locks.Lock(directory).wait(fcntl.LOCK_SH))
            given.save()
            os.utime(f"{given.store}/setup.json")  # For `jail prune`.
        for warning in recovery.take_untold(given):
            self._tell(warning)
        trees.while_opened_up = self._let_guards_look
        self._trees.append(trees)

    def _mount(self, trees: Trees, mounts: Mounts, wanted: dict[Mount, object]) -> None:
        """These mounts go on top of the covers, so the two must be brought in line."""
        covers = self._covers
        for place in (each.place for each in trees.repositories):
            # Git needs its private config to work, even if the host's is hidden or read-only.
            if covers.has_any_in(place.path) and os.path.isdir(place.private_root):
                covers.exempt_copy(place.path, place.private_root)
            if place.path == place.root:
                wanted.update(mounts.login_covers(trees.setup, place.root, self._tell))
        # The host's own directory, mounted into a held copy, comes without its covers.
        passed = [each.target for each in mounts.keep(wanted) if each.source == each.target]
        if any(map(covers.has_any_in, passed)):
            covers.restore()

    def _let_guards_look(self) -> None:
        """They cannot search a barred directory either, and the user may save a secret there."""
        self._covers.follow_renames()
        for part in self._opening.parts:
            if isinstance(part, Guard):
                part.look_everywhere()

    def hand_over(self, asked: Request) -> None:
        self._noticed, self._is_just_built = Noticed(self._plan), False

    def before_use(self, last: bool) -> None:
        if self._trees:
            with self._turn():
                if not (last and self._is_just_built):
                    self._look(is_between_commands=True)
                self._is_just_built = False
                if not self.failure:  # Then no command will run.
                    self._note_writing()

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """A forked worker has only the store's own lock."""
        return locks.unless_forked(self._opener, self._lock)

    def _note_writing(self) -> None:
        self._used_at, name = time.monotonic(), self._opening.jail_id
        if not self._opener.is_this_process:  # The opener removes its own when it is idle.
            name = writers.name_for_worker(name)
            if self._marker_pid != os.getpid():
                self._marker, self._marker_pid, self._trees[-1].own = None, os.getpid(), None
        for trees in self._trees:
            given = trees.setup
            if not given.is_staged and not trees.own:
                trees.own = writers.Writer(
                    trees.marker,
                    given.store,
                    given.trees,
                    time.time_ns() - 10**7,
                    is_alive=True,
                    is_own=True,
                )
                if self._marker:
                    writers.set_idle(self._marker, False)
                else:
                    with trees.turn():
                        self._marker = writers.begin(
                            given.state_dir, name, given.store, given.trees
                        )
        if self._watch:
            self._watch.soon(_JUST_NOW if self._is_blind else _TIME_TO_WRITE)

    @property
    def _is_blind(self) -> bool:
        return any(trees.is_blind for trees in self._trees)

    @property
    def _is_idle(self) -> bool:
        """For a moment after a use, a client may still be writing a file that it has opened."""
        return time.monotonic() > self._used_at + _TIME_TO_WRITE and self._launcher.is_idle

    def _look(self, *, is_between_commands: bool, everything: bool = False) -> None:
        is_idle = not is_between_commands and self._is_idle
        changed = self._watch.take() if self._watch and not everything else None
        if self._is_blind:
            changed = None
        if changed is None or changed:
            self._noticed.follow_removals()
        for trees in self._trees:
            has_new_covers = len(self._covers.by_target) != self._cover_count
            if changed is None or changed or has_new_covers or trees.is_pending:
                covers = list(self._covers.by_target.values())
                if newly_hidden := trees.hide([each.source for each in covers if each.kind.hides]):
                    changed = None
                if trees is self._trees[-1]:
                    self._cover_count = len(covers)
                try:
                    with host_failures("keep its private repositories"), trees.turn():
                        self._check_place(trees)
                        trees.look(
                            changed,
                            is_between_commands=is_between_commands,
                            is_quiet=self._launcher.is_empty if is_between_commands else is_idle,
                        )
                    self._report(trees)
                    self._mounts[0].ignore(newly_hidden, trees.survey.git_dirs)
                    self._mounts[0].include(self._begun())
                    self._mounts[0].refuse(self._needed())
                except Exception as error:  # Whatever it is, something is now left unchecked.
                    self._end_jail(error)
                if self._watch and self._watch.is_complete:
                    self._extend_watch(self._watch)

    def _begun(self) -> list[PrivateRepository]:
        return [each for trees in self._trees for each in trees.repositories if each.has_begun]

    def _needed(self) -> dict[str, list[Needed]]:
        repositories = (each for trees in self._trees for each in trees.repositories)
        return {git_dir: each.needed[git_dir] for each in repositories for git_dir in each.needed}

    def _end_jail(self, error: Exception) -> None:
        what = (
            "" if isinstance(error, JailError) else "its private repositories could not be kept: "
        )
        self.failure = f"{what}{error}"
        self._launcher.kill(JailEnded(self.failure))

    def _check_place(self, trees: Trees) -> None:
        if (given := trees.setup).is_staged or not self._opened:
            return
        moves = self._opened.moves(trees)
        if given.is_in_place and not moves:
            return
        self._tell(f"{min(moves, default=given.workspace)} was moved or removed")
        with contextlib.suppress(JailError, OSError):
            recovery.rescue(trees, moves, self._tell, has_ended=self._is_closed)
        what = "one of its repositories" if given.is_in_place else "its workspace"
        raise SetupError(f"{what} was moved or removed; open a new jail")

    def _extend_watch(self, watch: Watch) -> None:
        if self._opener.is_this_process:
            names = (path for trees in self._trees for path in trees.walk.paths())
            contents = self._noticed.directories.union(*(t.closely_watched for t in self._trees))
            for path in watch.cover(names, contents):  # A command has barred it since the walk.
                for trees in self._trees:
                    walk = trees.walk
                    trees.is_blind |= path in walk.directories and path not in walk.unsearchable

    def _report(self, trees: Trees) -> None:
        self._covers.follow_renames()  # A command may be running.
        found = sorted(trees.survey.git_dirs)
        has_news = trees.have_settings_changed or not set(found) <= set(self._planned.work_trees)
        trees.have_settings_changed = False
        while trees.sent:
            file, key = trees.sent.pop(0)
            self._log.write("git-config", "medium", "saved", file, rule=key)
        if has_news and self._launcher.alive:
            self._protect_what_settings_name(trees, found)

    def _protect_what_settings_name(self, trees: Trees, found: list[str]) -> None:
        self._planned = self._planned._replace(
            work_trees=tuple({*found, *self._planned.work_trees})
        )
        with contextlib.suppress(JailError):  # The next jail will report it.
            now = plans.current(self._opening.asked._replace(is_open=True), afresh=True)
            self._covers.add_restrictions(now)
            self._noticed.add_scripts(now)
            held = [path for given in now.facts[PlannedGit].setups for path in given.held]
            if new := [
                path for path in held if path not in trees.setup.held and not trees.setup.is_staged
            ]:
                with trees.turn():
                    trees.held.accept(new)
                    trees.setup.save()  # For `jail diff`.
                    trees.look(None, is_between_commands=False, is_quiet=False)

    def _look_meanwhile(self) -> bool:
        with self._lock:
            if self._is_closed or self._watch is None:
                return False
            is_idle = self._is_idle
            # A look opens barred directories, and the watch hears that and asks for another look.
            is_done = is_idle and not any(trees.own or trees.is_pending for trees in self._trees)
            if not (is_done and self._is_blind):
                self._look(is_between_commands=False)
            if not self._watch.is_complete:
                self._extend_watch(self._watch)
            if is_idle and not self.failure:  # After a failure, the last look must try again.
                self._note_idle()
            is_recent = (
                self._marker is not None and time.monotonic() < self._used_at + 2 * _TIME_TO_WRITE
            )
            must_poll = self._is_blind and not is_idle
            return is_recent or must_poll or any(trees.is_pending for trees in self._trees)

    def _note_idle(self) -> None:
        """Call after a look that began with the jail empty. What comes from now on is not ours."""
        for trees in self._trees:
            trees.own = None
        if marker := self._marker:
            self._marker = None
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._trees[0].marker)
            marker.release()

    def review(self, finished: Finished, mark: int) -> None:
        if finished.close_jail and self._trees:
            finished.close_jail()  # Which takes the last look.
        elif self._trees and not self._is_closed:
            with self._turn():
                was_idle = self._launcher.is_idle
                self._look(is_between_commands=True)
                marker = self._marker if self._marker_pid == os.getpid() else None
                if was_idle and marker and not self.failure:
                    self._trees[-1].own = None
                    writers.set_idle(marker, True)
        finished.changed += self._noticed.missing_scripts()
        finished.warnings += self.take_warnings()
        for path in self._noticed.live_files():
            finished.warnings.append(f"{path} has changed; review it before you approve it")
            with contextlib.suppress(SetupError):
                self._log.write("change", "medium", "changed", path)
        for text, warning in self._plan.facts[Explanations].items():
            if any(text.encode() in each for each in finished.output):
                finished.warnings.append(printable(warning))
        if finished.ending.exit_code == _GIT_FAILED and (outer := self._planned.outer_repository):
            below = shlex.quote(os.path.relpath(self._plan.workspace, outer))
            finished.warnings.append(
                f"the workspace is a subdirectory of the git repository {shlex.quote(outer)}, "
                "and the rest is not in the jail; to use git, make the repository the "
                f"workspace: --workspace {shlex.quote(outer)} --cwd {below}"
            )

    def _tell(self, warning: str) -> None:
        if (warning := printable(warning)) not in self._said and len(
            self._warnings
        ) < _MOST_WARNINGS:
            self._said.add(warning)
            self._warnings.append(warning)
            with contextlib.suppress(SetupError):
                self._log.write("git", "medium", "noted", self._plan.workspace, rule=warning)

    def take_warnings(self) -> list[str]:
        for trees in self._trees:
            self._tell_waiting(trees)
        taken, self._warnings = self._warnings, []
        return taken

    def _tell_waiting(self, trees: Trees) -> None:
        paths, trees.waiting = list(dict.fromkeys(trees.waiting)), []
        if not paths or trees.setup.is_staged:
            return
        with contextlib.suppress(SetupError):
            self._log.write_many("change", (("medium", "held", path) for path in paths))
        names = ", ".join(p.removeprefix(f"{self._plan.workspace}/") for p in paths[:_MOST_NAMES])
        more = f" and {len(paths) - _MOST_NAMES} more" if len(paths) > _MOST_NAMES else ""
        self._tell(
            f"held for review, as the host could run it: {names}{more}; "
            f"see `jail diff {trees.setup.id}`"
        )

    @contextlib.contextmanager
    def live_trees(self) -> Iterator[Trees]:
        """As a look has just found them."""
        with self._turn():
            if self._used_at < time.monotonic() - _JUST_NOW:
                self._look(is_between_commands=False)
            yield self._trees[-1]

    def close(self) -> None:
        if self._watch:
            self._watch.close()
        with self._lock:
            self._is_closed = True
            self._held_open.close()
            for trees in self._trees:
                with contextlib.suppress(JailError, OSError), trees.turn():
                    self._check_place(trees)
                    self._last_look_or_leave_marker(trees)
            self._opened.close()
            self._note_idle()

    def _last_look_or_leave_marker(self, trees: Trees) -> None:
        """An unlocked marker has the next jail finish the work, as if this one was killed."""
        try:
            with trees.harmless_if_it_fails():
                self._last_look(trees)
        except (JailError, OSError) as error:
            if (marker := self._marker) and not trees.setup.is_staged:
                self._marker = None
                marker.release()
                self._tell(
                    f"not all that the command did in git has reached you: {error}; "
                    "`jail apply` tries again"
                )

    def _last_look(self, trees: Trees) -> None:
        is_last = recovery.is_unused(trees.setup.store)
        of_workers = [] if trees.setup.is_staged else writers.files_of_workers(trees.marker)
        if self._marker or of_workers or trees.setup.is_staged:
            may_have_locks = trees.is_pending or not self._launcher.is_vacated
            if is_last and (may_have_locks or repair.has_closed_modes(trees)):
                repair.repair(trees)
            trees.look(None, is_between_commands=True, is_quiet=True)
            self._report(trees)
            if trees.is_pending and not trees.setup.is_staged:
                trees.setup.flag(setup.UNFINISHED, True)
        for file in of_workers:
            os.unlink(file)
        if is_last and not trees.setup.is_staged:
            recovery.tidy(trees)
