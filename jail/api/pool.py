"""`Pool`: jails built ahead, each used once."""

import collections
import contextlib
import os
import threading
from typing import Any, Self, Unpack

from jail import interrupts
from jail.api.arguments import Call
from jail.api.jail import Runner
from jail.client import exchange
from jail.errors import JailError, ProfileError, SetupError, host_failures
from jail.owner.owner import Owner
from jail.policy import options
from jail.policy.options import Options, ProfileLike, StrPath
from jail.protocol.launcher import Spawn
from jail.result import Result


class Pool(Runner):
    """Keeps `size` fresh jails ready. When none is, `run` builds its own rather than wait."""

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
        self._spares: collections.deque[Owner] = collections.deque()
        self._spent: collections.deque[Owner] = collections.deque()
        self._busy: set[Owner] = set()
        self._work, self._open, self._opener = threading.Event(), True, os.getpid()
        with contextlib.ExitStack() as undo:
            for _ in range(size):
                self._spares.append(undo.enter_context(self._spare()))
            undo.pop_all()
        self._keeper = threading.Thread(target=self._keep, name="jail-pool", daemon=True)
        self._keeper.start()

    @property
    def ready(self) -> int:
        """How many spares are waiting."""
        return len(self._spares)

    def _spare(self) -> Owner:
        """A launcher's first spawn faults in many pages, so have it fail to run a directory."""
        owner = Owner(self._request)
        with host_failures("start the jail"):
            owner.launcher.ask(Spawn([b"/"], {}, "/")).close()
        return owner

    def _keep(self) -> None:
        while self._open:
            self._work.wait()
            self._work.clear()
            with contextlib.suppress(JailError):  # The next `run` meets the same error itself.
                while self._spent or (self._open and len(self._spares) < self._size):
                    if self._spent:
                        self._spent.popleft().close()
                    else:
                        self._spares.append(self._spare())

    def _take(self) -> Owner:
        """A spare, unless anything that its plan was made from has changed since."""
        while self._opener == os.getpid():  # A forked worker would share spares with its parent.
            try:
                spare = self._spares.popleft()
            except IndexError:
                break
            if spare.alive and spare.plan.host.unchanged():
                spare.workspace_watch.reset()
                if spare.stage:
                    spare.stage.restart_clock()
                return spare
            self._spent.append(spare)
        return Owner(self._request)

    def _run(self, call: Call) -> Result[Any]:
        self._refuse_if_closed()
        call.run.last = True
        with interrupts.deferred():
            owner = self._take()
            self._busy.add(owner)
            try:
                self._refuse_if_closed()  # `close` may have looked at `_busy` before we joined it.
                return exchange.run(owner, call.run, call.input, call.text, call.cancel)
            finally:
                if owner.launcher.is_vacated and self._open and self._opener == os.getpid():
                    self._spent.append(owner)  # Nothing of the command's is left to wait for.
                else:
                    owner.close()
                self._busy.discard(owner)
                self._work.set()

    def _refuse_if_closed(self) -> None:
        if not self._open:
            raise SetupError("the pool is closed")

    def close(self) -> None:
        """End the spares, and any command that is still running."""
        with interrupts.deferred():
            self._open = False
            busy = list(self._busy)
            if self._opener == os.getpid():
                for owner in busy:
                    owner.launcher.kill()
                self._work.set()
                self._keeper.join()
            for owner in (*busy, *self._spares.copy(), *self._spent.copy()):
                owner.close()
            self._spares.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
