"""The owner's side of a jail's covers. The fork server keeps them; here they are recorded, and
added to when the host's edits call for more."""

import contextlib
import dataclasses
import os
import threading
import time
from _socket import SHUT_RDWR  # `socket` is slow to import.
from collections.abc import Iterable
from typing import TYPE_CHECKING

from jail.errors import JailError, SetupError
from jail.features.covers import messages
from jail.features.covers.messages import Cover
from jail.features.covers.plan import planning
from jail.features.covers.plan.planning import PlannedCovers
from jail.linux import inodes
from jail.linux.descriptors import poller
from jail.linux.opener import Opener
from jail.owner import plans
from jail.owner.launcher import Launcher
from jail.owner.part import Opening, Part
from jail.plan.file_marks import is_settled
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rank, Rule, ancestors
from jail.policy.patterns import is_pattern
from jail.protocol.channel import Channel
from jail.protocol.spec import CoverKind

if TYPE_CHECKING:
    from jail.features.covers.owner.arrivals import Arrivals

_MOST_COVERS, _MOST_WARNINGS = 20_000, 20
_BETWEEN_PLANS = 0.2  # A host that saves in a loop must not keep us planning.
_PATIENCE = 60.0
_APPEARED = "appeared while the jail was open"


class Covers(Part):
    """It is opened before the jail is built, so that no replacement falls in between."""

    def __init__(self, opening: Opening) -> None:
        plan = opening.plan
        self._request, self._plan, self._log = opening.asked, plan, opening.log
        self.by_target = dict(plan.facts[PlannedCovers])
        self._directories = {
            directory
            for cover in self.by_target.values()
            for directory in list(ancestors(cover.source))[: _depth(cover)]
        }
        self._times, self._count = _times(self._directories), len(self.by_target)
        self._arrivals, self._began_ns = _arrivals(plan), inodes.file_time()
        self._warnings: list[str] = []
        self._plan_again_at: float | None = None
        self._planned_at = 0.0
        self._keeper: Channel | None = None
        self._lock, self._opener = threading.RLock(), Opener()

    def start(self, launcher: Launcher) -> None:
        """Hand the covers to the fork server."""
        if not self.by_target and not self._arrivals:
            return
        covers = [cover.packed() for cover in self.by_target.values()]
        request = messages.KeepCovers(covers, self._plan.spec.account, self._began_ns)
        self._keeper = launcher.ask_helper("covers.server.keeper.CoverHelper", request)
        self._thread = threading.Thread(target=self._listen, name="jail-covers", daemon=True)
        self._thread.start()

    def before_use(self, last: bool) -> None:
        """Return once all that the host has saved so far is covered. Cheap if it saved nothing."""
        if self._keeper is None:
            return
        if self._arrivals:
            self._take_news()
        times = _times(self._directories)
        if times is None or times != self._times or self._count != len(self.by_target):
            self._count = len(self.by_target)
            check_all = messages.AddCovers([])
            # An error means that the jail has ended, which its next use will report.
            with contextlib.suppress(ConnectionError), self._keeper.ask(check_all) as done:
                if not done.readable(_PATIENCE):
                    raise SetupError(f"the fork server did not answer in {_PATIENCE:.0f} s")
            self._times = times
            self._take_news()
        if self.failure:
            raise SetupError(f"the jail has ended: {self.failure}")

    def take_warnings(self) -> list[str]:
        if self._keeper is None or not self._opener.is_this_process:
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
            except (JailError, OSError) as error:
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
        return True

    def _record(self, covers: list[Cover]) -> None:
        for cover in covers:
            if cover.kind == CoverKind.PIN:
                continue
            self._log.write("cover", "medium", "restored", cover.source)
            rule = self._plan.rules.get(cover.target)
            if rule is None:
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
        # Not the search for .env files: it would now find those that the jail itself has edited.
        profile = dataclasses.replace(self._request.profile, hide_dotenv=False)
        try:
            now = plans.current(self._request._replace(profile=profile), afresh=True)
        except JailError:  # The next jail will report it. This one keeps the covers that it has.
            return []
        return self._new_in(now)

    def add_restrictions(self, now: Plan) -> None:
        """Return once the jail has what a later plan hides or protects."""
        with self._lock:
            if self._keeper is not None:
                self._add(self._keeper, self._new_in(now))
        self.before_use(False)

    def _new_in(self, now: Plan) -> list[Rule]:
        return [
            Rule(cover.source, Access(cover.kind), "", Rank.SAFEGUARD)
            for cover in now.facts[PlannedCovers].values()
            if cover.target not in self.by_target
        ]

    def _add(self, keeper: Channel, rules: list[Rule]) -> None:
        covers = (cover for rule in rules for cover in planning.added(self._plan, rule))
        new: dict[str, Cover] = {}
        for cover in covers:
            known = new.get(cover.target) or self.by_target.get(cover.target)
            if known is None or _strength(cover) > _strength(known):
                new[cover.target] = cover
        self.by_target |= new
        if len(self.by_target) > _MOST_COVERS:
            raise SetupError(f"more than {_MOST_COVERS} paths are hidden or protected")
        if new:
            with contextlib.suppress(ConnectionError):  # The jail has ended.
                keeper.send(messages.AddCovers([cover.packed() for cover in new.values()]))

    def _fail(self, reason: str) -> None:
        """The fork server ends a jail whose owner hangs up."""
        assert self._keeper is not None
        self.failure = f"its covers could not be kept: {reason}"
        self._keeper.socket.shutdown(SHUT_RDWR)

    def close(self) -> None:
        if self._keeper is not None:
            self._keeper.socket.shutdown(SHUT_RDWR)
            if self._thread is not threading.current_thread():  # The collector can run us there.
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


def _strength(cover: Cover) -> int:
    return list(CoverKind).index(cover.kind)


def _depth(cover: Cover) -> int:
    """How many directories lie between a cover's grant and its target, the grant included."""
    return cover.target.count("/") - cover.grant.count("/")


def _times(directories: Iterable[str]) -> list[int] | None:
    """When each last had a name changed. None if one is so fresh that it could change unseen."""
    times = []
    for directory in directories:
        with contextlib.suppress(OSError):
            times.append(os.stat(directory).st_ctime_ns)
    return times if all(map(is_settled, times)) else None
