"""The owner's side of a jail's covers. The fork server keeps them; here they are recorded, and
added to when the host's edits call for more."""

import contextlib
import os
import threading
import time
from _socket import SHUT_RDWR  # `socket` is slow to import.
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from jail.errors import JailError, SetupError
from jail.features.covers import messages
from jail.features.covers.messages import Cover
from jail.features.covers.owner.overlay import Overlay
from jail.features.covers.plan import planning
from jail.features.covers.plan.planning import PlannedCovers, RenamablePaths
from jail.linux import inodes, locks
from jail.linux.descriptors import poller
from jail.linux.opener import Opener
from jail.owner import plans
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Opening, Part
from jail.owner.ticker import Ticker
from jail.plan.draft import BARRED
from jail.plan.file_marks import is_settled
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rank, Rule, Rules, ancestors, within
from jail.policy.patterns import is_pattern
from jail.policy.set_aside import WHY_HIDDEN
from jail.protocol.channel import Channel
from jail.protocol.spec import CoverKind

if TYPE_CHECKING:
    from jail.features.covers.owner.arrivals import Arrivals

_MOST_COVERS, _MOST_WARNINGS = 20_000, 20
_BETWEEN_PLANS = 0.2  # A host that saves in a loop must not keep us planning.
_STALE_FOR = 0.5  # Seconds, at most, for an overlay while a command runs.
_PATIENCE = 60.0
_APPEARED = "appeared while the jail was open"
_WAS_BARRED = "jail could not list it while this jail was open"


class Covers(Part):
    """It is opened before the jail is built, so that no replacement falls in between."""

    can_wait = True

    def __init__(self, opening: Opening) -> None:
        plan = opening.plan
        self._request, self._plan, self._log = opening.asked, plan, opening.log
        self.by_target = dict(plan.facts[PlannedCovers])
        self._directories = set(_directories_above(self.by_target.values()))
        self._renamable = plan.facts[RenamablePaths]
        for top, path in self._renamable.hidden:
            self._directories.update((top, *(f"{top}/{above}" for above in ancestors(path))))
        self.on_new_covers: Callable[[], None] = lambda: None  # It must not wait.
        self._causes = {rule.path: rule for rule in plan.absent}  # Of later covers, by host path.
        self._told: set[str] = set()  # Another part tells the user of these.
        self._times, self._count = _times(self._directories), len(self.by_target)
        self._arrivals, self._began_ns = _arrivals(plan), inodes.file_time()
        self._warnings: list[str] = []
        self._plan_again_at: float | None = None
        self._planned_at = 0.0
        self._keeper: Channel | None = None
        self._lock, self._opener = threading.RLock(), Opener()
        self._overlay: Overlay | None = None
        self._ticker = Ticker("jail-overlay", self._refresh_meanwhile, _STALE_FOR, _STALE_FOR)
        if plan.is_staged or plan.spec.mask:
            self._overlay = Overlay(is_read_only=not plan.is_staged)
            self.descriptors = [self._overlay.descriptor]
        self._inodes = _inodes(_overlaid_directories(plan) if self._overlay else ())

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher
        if self._overlay and not self._overlay.take_handle():
            self._overlay = None
        if self.by_target or self._arrivals:
            self._hand_to_keeper()
        self.follow_renames(is_launch=True)

    def _hand_to_keeper(self) -> Channel:
        covers = [cover.packed() for cover in self.by_target.values()]
        request = messages.KeepCovers(covers, self._plan.spec.account, self._began_ns)
        self._keeper = self._launcher.ask_helper("covers.server.keeper.CoverHelper", request)
        self._thread = threading.Thread(target=self._listen, name="jail-covers", daemon=True)
        self._thread.start()
        return self._keeper

    def hides(self, path: str) -> bool:
        return (cover := self.by_target.get(path)) is not None and cover.kind.hides

    def has_any_in(self, directory: str) -> bool:
        return directory in self._directories

    def exempt_copy(self, directory: str, copy: str) -> None:
        """Call before `copy` is mounted on the host's `directory`. It must have nothing hidden."""
        found = os.stat(copy)
        identity = found.st_dev, found.st_ino
        with locks.unless_forked(self._opener, self._lock):
            inside = (c for c in self.by_target.values() if c.source.startswith(f"{directory}/"))
            new = [c._replace(copy_above=identity) for c in inside if c.copy_above != identity]
            self.by_target |= {cover.target: cover for cover in new}
        if new and self._keeper:
            _add_and_wait(self._keeper, new)

    def restore(self) -> None:
        """Return once every cover is in place again."""
        if self._keeper:
            _add_and_wait(self._keeper, [])

    def later_rules(self) -> Rules:
        rules = {}
        for cover in list(self.by_target.values()):
            cause = self._causes.get(cover.source)
            planned = self._plan.rules.get(cover.target)
            is_later = cover.kind.hides and (planned is None or planned.visible)
            if cause and is_later and os.path.lexists(cover.source):
                rules[cover.target] = cause._replace(path=cover.target, origin=cover.source)
        return rules

    def mark(self) -> int:
        if self._overlay:
            self._ticker.note_use(1)
        return 0

    def review(self, finished: Finished, mark: int) -> None:
        if self._overlay:
            self._ticker.note_use(-1)

    def _refresh_meanwhile(self) -> None:
        with contextlib.suppress(JailError, OSError):  # The next use reports it.
            self.before_use(False)

    def _refresh(self) -> None:
        """Call before covers are checked, since a name that the host has made shows only now."""
        if self._overlay:
            with locks.unless_forked(self._opener, self._lock):
                self._overlay.refresh()

    def before_use(self, last: bool) -> None:
        """Return once all that the host has saved so far is covered. Cheap if it saved nothing."""
        times = _times(list(self._directories))
        self._refresh()
        self._warn_of_swaps()
        if times is None or times != self._times:
            self.follow_renames()
        if self._keeper is None:
            return
        if self._arrivals:
            self._take_news()
        if times is None or times != self._times or self._count != len(self.by_target):
            self._count = len(self.by_target)
            self.restore()
            self._times = times
            self._take_news()
        if self.failure:
            raise SetupError(f"the jail has ended: {self.failure}")

    def follow_renames(self, *, is_launch: bool = False) -> None:
        """Have the keeper hide what a jail has set aside. It does not wait for that."""
        if not (self._renamable.hidden and self._opener.is_this_process and self._launcher.alive):
            return
        from jail.features.covers.owner import renamed

        with self._lock:
            paths, unlistable = renamed.to_hide(self._plan, is_launch=is_launch)
            for directory in sorted(unlistable - self._told):
                self._warn(f"{directory} is hidden, as {BARRED}")
            if paths := paths | unlistable:
                self._told.update(paths)
                why = dict.fromkeys(paths, WHY_HIDDEN) | dict.fromkeys(unlistable, _WAS_BARRED)
                rules = [Rule(path, Access.HIDE, why[path], Rank.SAFEGUARD) for path in sorted(why)]
                self._add(self._keeper or self._hand_to_keeper(), rules)

    def _warn_of_swaps(self) -> None:
        """An overlay cannot forget a directory while a cover is mounted below it."""
        before = dict(self._inodes) if self._overlay else {}
        now = _inodes(before)
        for directory in (each for each in before if before[each] != now[each]):
            self._inodes[directory] = now[directory]
            self._warn(f"{directory} was replaced or moved, and only a new jail sees that")

    def take_warnings(self) -> list[str]:
        if not self._opener.is_this_process:
            return []
        with self._lock:
            self._take_news()
            warnings, self._warnings = self._warnings, []
        return warnings

    def _listen(self) -> None:
        poll = poller(self._keeper, self._arrivals)
        while self._take_news():
            due = self._plan_again_at
            poll.poll(None if due is None else max(0, due - time.monotonic()) * 1000)

    def _take_news(self) -> bool:
        """Returns False once there will be no more."""
        if not self._opener.is_this_process:
            return False
        with self._lock:
            if self._keeper is None or self._keeper.fileno() < 0:
                return False
            try:
                return self._follow_host(self._keeper)
            except Exception as error:  # Whatever it is, nobody would follow the host any more.
                self._fail(str(error))
                return False

    def _follow_host(self, keeper: Channel) -> bool:
        while keeper.readable(0):
            message, _ = keeper.receive()
            if isinstance(message, messages.CoversFailed):
                raise SetupError(message.reason)
            if isinstance(message, messages.CoversPolled):
                self._warn(
                    "inotify is at its limit, so a file that the host replaces is hidden or "
                    f"protected again later than usual; raise fs.inotify.{message.limit}"
                )
                continue
            if not isinstance(message, messages.Covered):
                return False
            self._record([self.by_target[target] for target in message.targets])
            self._plan_again_at = self._planned_at + _BETWEEN_PLANS
        if self._arrivals:
            self._add(keeper, self._arrivals.read(self._warn))
        if self._plan_again_at is not None and self._plan_again_at <= time.monotonic():
            self._plan_again_at, self._planned_at = None, time.monotonic()
            self._add(keeper, self._restrictions_now())
            self.follow_renames()
        return True

    def _record(self, covers: list[Cover]) -> None:
        above = _directories_above(cover for cover in covers if cover.is_overlaid)
        self._inodes |= _inodes({*above} - {self._plan.workspace, *self._inodes})
        for cover in covers:
            if cover.kind == CoverKind.PIN:
                continue
            self._log.write("cover", "medium", "restored", cover.source)
            rule = self._plan.rules.get(cover.target)
            if rule is None and cover.source not in self._told:
                state = "hidden" if cover.kind.hides else "read-only"
                if len(self._warnings) < _MOST_WARNINGS // 2:  # The rest is for graver ones.
                    self._warn(f"{cover.source} {_APPEARED}, and is {state} now")
            elif rule and rule.code:  # A command may have written the new one.
                self._warn(f"{cover.source} was replaced, so only a new jail can run it")

    def _warn(self, warning: str) -> None:
        if warning not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(warning)

    def _restrictions_now(self) -> list[Rule]:
        """A saved file can restrict others: git's config names scripts, and a link has a target."""
        try:
            now = plans.current(self._request._replace(is_open=True), afresh=True)
        except JailError:  # The next jail will report it. This one keeps the covers that it has.
            return []
        return self._new_in(now)

    def add_restrictions(self, now: Plan) -> None:
        """Return once the jail has what a later plan hides or protects."""
        self.restrict(self._new_in(now))

    def restrict(self, rules: Collection[Rule], *, is_told: bool = False) -> None:
        """Return once the jail has these covers. A dict says what each BLANK one now reads as."""
        if rules and self._opener.is_this_process and self._launcher.alive:
            with self._lock:
                self._told.update(rule.path for rule in rules if is_told)
                self._add(self._keeper or self._hand_to_keeper(), rules)
            self.restore()
            self.before_use(False)

    def _new_in(self, now: Plan) -> list[Rule]:
        return [
            Rule(cover.source, Access(cover.kind), f"it {_APPEARED}", Rank.SAFEGUARD)
            for cover in now.facts[PlannedCovers].values()
            if cover.target not in self.by_target
        ]

    def _add(self, keeper: Channel, rules: Collection[Rule]) -> None:
        contents = {rule.path: rules[rule] for rule in rules} if isinstance(rules, dict) else {}
        new: dict[str, Cover] = {}
        for rule in rules:
            for cover in planning.added(self._plan, rule):
                known = new.get(cover.target) or self.by_target.get(cover.target)
                if known is None or _strength(cover) > _strength(known):
                    content = contents.get(rule.path, "") if cover.kind.hides else ""
                    new[cover.target] = cover._replace(content=content)
        for known in self.by_target.values() if contents else ():
            content = contents.get(known.source, known.content)
            if known.kind == CoverKind.BLANK and content != known.content:
                new.setdefault(known.target, known._replace(content=content))
        self.by_target |= new
        for rule in (rule for rule in rules if not rule.visible):
            self._causes.setdefault(rule.path, rule)
        if len(self.by_target) > _MOST_COVERS:
            raise SetupError(f"more than {_MOST_COVERS} paths are hidden or protected")
        if new:
            self._directories.update(_directories_above(new.values()))
            self._refresh()
            with contextlib.suppress(ConnectionError):  # The jail has ended.
                keeper.send(messages.AddCovers([cover.packed() for cover in new.values()]))
            self.on_new_covers()

    def drop_overlay(self) -> None:
        """Our handle keeps it mounted."""
        with self._lock:
            if self._overlay:
                self._overlay.close()

    def _fail(self, reason: str) -> None:
        """The fork server ends a jail whose owner hangs up."""
        assert self._keeper is not None
        self.failure = f"its covers could not be kept: {reason}"
        self._keeper.socket.shutdown(SHUT_RDWR)

    def close(self) -> None:
        self._ticker.close()
        self.drop_overlay()
        if self._keeper is not None:
            self._keeper.socket.shutdown(SHUT_RDWR)
            # It may have failed to start, and the collector can run us in it.
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join(1)
            with self._lock:
                self._keeper.close()
        if self._arrivals:
            self._arrivals.close()


def _arrivals(plan: Plan) -> "Arrivals | None":
    """None if the plan has no pattern to watch for."""
    if not any(map(is_pattern, plan.profile.hide + plan.profile.protect)):
        return None
    from jail.features.covers.owner.arrivals import Arrivals
    from jail.features.covers.plan.search import Searched

    return Arrivals(plan.facts[Searched]) if any(plan.facts[Searched].search.starts()) else None


def _add_and_wait(keeper: Channel, covers: list[Cover]) -> None:
    """The keeper checks all of its covers before it answers."""
    request = messages.AddCovers([cover.packed() for cover in covers])
    # An error means that the jail has ended, which its next use will report.
    with contextlib.suppress(ConnectionError), keeper.ask(request) as done:
        if not done.readable(_PATIENCE):
            raise SetupError(f"the fork server did not answer in {_PATIENCE:.0f} s")


def _strength(cover: Cover) -> int:
    return list(CoverKind).index(cover.kind)


def _directories_above(covers: Iterable[Cover]) -> Iterator[str]:
    """On the host, those between each cover and its grant, the grant included."""
    for cover in covers:
        yield from list(ancestors(cover.source))[: cover.target.count("/") - cover.grant.count("/")]


def _times(directories: Iterable[str]) -> list[int] | None:
    """When each last had a name changed. None if one is so fresh that it could change unseen."""
    times = []
    for directory in directories:
        with contextlib.suppress(OSError):
            times.append(os.stat(directory).st_ctime_ns)
    return times if all(map(is_settled, times)) else None


def _overlaid_directories(plan: Plan) -> set[str]:
    """Those of the workspace that have a mount below them."""
    above = (each for rule in plan.rules.values() for each in ancestors(rule.origin or "/"))
    return {each for each in above if within(each, plan.workspace)} - {plan.workspace}


def _inodes(directories: Iterable[str]) -> dict[str, int | None]:
    found = dict[str, int | None].fromkeys(directories)
    for directory in found:
        with contextlib.suppress(OSError):
            found[directory] = os.stat(directory).st_ino
    return found
