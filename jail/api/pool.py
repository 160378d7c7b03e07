"""`Pool`: jails built ahead, each used once."""

import collections
import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypedDict, Unpack

from jail import interrupts
from jail.api import arguments
from jail.api.arguments import Call
from jail.api.jail import Jail, Runner
from jail.api.spare import Spare
from jail.errors import JailError, ProfileError, SetupError
from jail.owner.owner import Owner
from jail.policy import options
from jail.policy.options import Limits, Options, ProfileLike, Request, StrPath
from jail.result import Result


class _Labels(TypedDict, total=False):
    agent_id: str | None
    task_id: str | None
    on_alert: Callable[[dict[str, Any]], object] | None
    on_record: Callable[[dict[str, Any]], object] | None


class LeaseOptions(Limits, _Labels, total=False):
    """What one lease may change. It cannot add a grant."""


# The owner keeps these, so a jail that is already built can take new ones.
_ADJUSTABLE = {"timeout", "max_output", *_Labels.__annotations__}
_MOST_BUILDERS = 4  # More would only wait for the interpreter's lock and the fork server.


class Pool(Runner):
    """Keeps `size` fresh jails ready. When none is, a call builds its own rather than wait."""

    def __init__(
        self,
        profile: ProfileLike = "reader",
        workspace: StrPath | None = None,
        *,
        size: int = 4,
        **grants: Unpack[Options],
    ) -> None:
        if type(size) is not int or not 1 <= size <= 1024:
            raise ValueError("size must be a whole number from 1 to 1024")
        self._request, self._size = options.request(profile, workspace, grants, "Pool"), size
        if self._request.hooks.resume:
            raise ProfileError("resume: a stage takes one jail at a time; use a Jail, not a Pool")
        self._open = True
        self._by_process: dict[int, _Supply] = {}
        try:
            with interrupts.deferred():
                self._by_process[os.getpid()] = _Supply(self._request, size, fill_now=True)
        except BaseException:  # From a deferred handler. The caller gets nothing to close.
            self.close()
            raise

    @property
    def _supply(self) -> "_Supply":
        """A forked worker gets spares and threads of its own, and leaves its parent's alone."""
        self._refuse_if_closed()
        if (pid := os.getpid()) not in self._by_process:
            fresh = _Supply(self._request, self._size, fill_now=False)
            if self._by_process.setdefault(pid, fresh) is not fresh:  # Another thread was first.
                fresh.close()
        return self._by_process[pid]

    @property
    def ready(self) -> int:
        """How many spares are waiting."""
        supply = self._by_process.get(os.getpid())
        return len(supply.spares) if supply else 0

    def _refuse_if_closed(self) -> None:
        if not self._open:
            raise SetupError("the pool is closed")

    def _lend(self, supply: "_Supply", owner: Owner) -> None:
        supply.lent.add(owner)
        if not self._open:  # `close` may have looked before we joined.
            owner.close()
            self._refuse_if_closed()

    def _run(self, call: Call) -> Result[Any]:
        call.run.last = True
        with interrupts.deferred():
            supply = self._supply
            self._lend(supply, owner := supply.take(self._request))
            try:
                return call.perform(owner)
            finally:
                supply.dispose(owner)

    def take(self, **lease: Unpack[LeaseOptions]) -> Jail:
        """A fresh jail, which is the caller's until it closes it, and is never used again.

        A limit other than `timeout` and `max_output` has a jail built on the spot.
        """
        arguments.check_names("Pool.take", lease, LeaseOptions)
        asked = options.adjusted(self._request, lease)
        with interrupts.deferred():
            supply = self._supply
            if all(name in _ADJUSTABLE or value is None for name, value in lease.items()):
                owner = supply.take(asked)
                supply.refill()
            else:
                owner = Owner(asked)
            self._lend(supply, owner)
            return Jail._of(owner)

    def close(self) -> None:
        """End the spares, and every jail that is still running a command or taken."""
        with interrupts.deferred():
            self._open = False
            if supply := self._by_process.get(os.getpid()):
                supply.close()


class _Supply:
    """One process's spares, and the threads that build them and clear up used jails."""

    def __init__(self, request: Request, size: int, *, fill_now: bool) -> None:
        self._request = request._replace(hooks=request.hooks._replace(is_pooled=True))
        self._size = size
        self.spares: collections.deque[Spare] = collections.deque()
        self.lent: weakref.WeakSet[Owner] = weakref.WeakSet()
        self._spent: collections.deque[Owner] = collections.deque()
        self._open, self._building = True, 0
        self._turn = threading.Lock()  # For `_building`.
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        try:
            while fill_now and len(self.spares) < size:
                self.spares.append(Spare(lambda: Owner(self._request)))
            for _ in range(min(size, len(os.sched_getaffinity(0)), _MOST_BUILDERS)):
                thread = threading.Thread(target=self._keep_filled, name="jail-pool", daemon=True)
                thread.start()
                self._threads.append(thread)
        except BaseException:
            self.close()
            raise

    def _keep_filled(self) -> None:
        while self._open:
            self._wake_ups.get()
            with contextlib.suppress(JailError):  # The next call meets the same error itself.
                while self._replace_spent():
                    pass

    def _replace_spent(self) -> bool:
        """The kernel takes the used jails down while a new one is built. False if none was due."""
        with contextlib.ExitStack() as afterwards:
            with contextlib.suppress(IndexError):
                while True:
                    afterwards.enter_context(self._spent.popleft()).launcher.kill()
            with self._turn:
                if not self._open or len(self.spares) + self._building >= self._size:
                    return False
                self._building += 1
            try:
                self.spares.append(Spare(lambda: Owner(self._request)))
            finally:
                with self._turn:
                    self._building -= 1
        return True

    def refill(self) -> None:
        self._wake_ups.put(None)

    def take(self, asked: Request) -> Owner:
        """A spare that is still current, or else a new jail."""
        while True:
            try:
                spare = self.spares.popleft()
            except IndexError:
                return Owner(asked)
            is_current, owner = spare.is_current(), spare.release()
            if is_current:
                owner.hand_over(asked)
                return owner
            self._spent.append(owner)

    def dispose(self, owner: Owner) -> None:
        # Many callers can outrun the threads, and each spent jail holds descriptors.
        if owner.launcher.is_vacated and self._open and len(self._spent) < self._size:
            self._spent.append(owner)  # Nothing of the command's is left to wait for.
        else:
            owner.close()
        self.refill()

    def close(self) -> None:
        self._open = False
        lent = list(self.lent.copy())
        for owner in lent:
            owner.launcher.kill()
        for _ in self._threads:
            self.refill()
        for thread in self._threads:
            thread.join()
        for owner in (*lent, *map(Spare.release, self.spares.copy()), *self._spent.copy()):
            owner.close()
        self.spares.clear()
