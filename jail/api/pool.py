"""`Pool`: jails built ahead, each used once."""

import collections
import contextlib
import os
import threading
from typing import Any, Self, Unpack

from jail.api.jail import Runner
from jail.client import exchange
from jail.errors import JailError, SetupError
from jail.owner.command import Call
from jail.owner.owner import Session, host_failures
from jail.policy import options
from jail.policy.options import Options, ProfileLike, StrPath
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
        if not isinstance(size, int) or not 1 <= size <= 1024:
            raise ValueError("size must be a whole number from 1 to 1024")
        self._request, self._size = options.request(profile, workspace, grants), size
        self._spares: collections.deque[Session] = collections.deque()
        self._spent: collections.deque[Session] = collections.deque()
        self._busy: set[Session] = set()
        self._work, self._open, self._opener = threading.Event(), True, os.getpid()
        with contextlib.ExitStack() as undo:
            for _ in range(size):
                self._spares.append(undo.enter_context(contextlib.closing(self._spare())))
            undo.pop_all()
        self._keeper = threading.Thread(target=self._keep, name="jail-pool", daemon=True)
        self._keeper.start()

    @property
    def ready(self) -> int:
        """How many spares are waiting."""
        return len(self._spares)

    def _spare(self) -> Session:
        """A launcher's first spawn faults in many pages, so have it fail to run a directory."""
        session = Session(self._request)
        order = ([b"/"], dict[str, str](), "/", None, None, False, False, None)
        with host_failures("start the jail"), open(os.devnull) as null:
            session.ask("run", order, [null.fileno()] * 2).close()
        return session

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

    def _take(self) -> Session:
        """A spare, unless anything that its plan was made from has changed since."""
        while self._opener == os.getpid():  # A forked worker would share spares with its parent.
            try:
                spare = self._spares.popleft()
            except IndexError:
                break
            if spare.alive and spare.plan.host.unchanged():
                spare.tripwires.reset()
                if spare.staging:
                    spare.staging.restart_clock()
                return spare
            self._spent.append(spare)
        return Session(self._request)

    def _run(self, call: Call, data: memoryview | None, text: bool) -> Result[Any]:
        if not self._open:
            raise SetupError("the pool is closed")
        session = self._take()
        self._busy.add(session)
        try:
            return exchange.run(session, call._replace(last=True), data, text)
        finally:
            self._busy.discard(session)
            if session.init.vacated and self._open and self._opener == os.getpid():
                self._spent.append(session)  # Nothing of the command's is left to wait for.
            else:
                session.close()
            self._work.set()

    def close(self) -> None:
        """End the spares, and any command that is still running."""
        self._open = False
        if self._opener == os.getpid():
            self._work.set()
            self._keeper.join()
        for session in (*self._spares, *self._spent, *self._busy):
            session.close()
        self._spares.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
