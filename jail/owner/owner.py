"""The owner of one jail: it holds the plan, the log, the features' parts and the launcher's end.

For an ordinary jail it lives in the calling process, and for a named one in a process of its own.
"""

import contextlib
import functools
import os
import stat
import time
import weakref
from collections.abc import Sequence

from jail import feature_table, interrupts
from jail.client.link import Link
from jail.errors import JailError, ProfileError, SetupError, host_failures
from jail.linux.descriptors import close_all
from jail.linux.opener import Opener
from jail.owner import launcher, plans
from jail.owner.command import OwnedCommand
from jail.owner.launcher import Launcher
from jail.owner.outcome import Ending
from jail.owner.part import Finished, Log, Login, Opening, Part, as_in_force
from jail.owner.reporter import Reporter, new_id
from jail.plan.plan import Plan
from jail.policy.options import Request
from jail.protocol import client
from jail.protocol.launcher import Launch, PathMoved, Spawn
from jail.protocol.message import Message
from jail.protocol.spec import Supplied

_ATTEMPTS = 8


class Owner(Link):
    plan: Plan
    log: Log
    parts: list[Part]
    launcher: Launcher
    reporter: Reporter

    def __init__(self, asked: Request, prepared: plans.Prepared | None = None) -> None:
        """With `prepared`, nothing is planned or written. It may be stale: see api/spare.py."""
        self.asked, self.id, self.began = asked, new_id(), time.monotonic()
        self._commands = weakref.WeakValueDictionary[str, OwnedCommand]()
        with interrupts.deferred(), host_failures("start the jail"):
            # Other programs may be changing the workspace, so a plan can be stale when it arrives.
            for attempt in range(1 if prepared else _ATTEMPTS):
                with contextlib.ExitStack() as opened:
                    self.prepared = prepared or plans.prepared(asked, afresh=attempt > 0)
                    launched = self._launch(self.prepared, opened)
                    if isinstance(launched, Launcher):
                        kept = opened.pop_all()
                        self._close_parts = weakref.finalize(self, _close, kept, Opener())
                        return
        if isinstance(launched, PathMoved):
            raise SetupError(f"{launched.path} kept changing while the jail was being built")
        raise SetupError("the launcher keeps dying; try `jail doctor`")

    def _launch(
        self, prepared: plans.Prepared, opened: contextlib.ExitStack
    ) -> Launcher | PathMoved | None:
        """`opened` closes in reverse: first the jail, and then its parts."""
        self.plan = plan = prepared.plan
        self.log = feature_table.load(feature_table.LOG)(self.asked, plan, self.id)
        warnings, supplied = list(plan.warnings), Supplied()
        self.parts, in_force = [], self.asked._replace(profile=plan.profile)
        opening = Opening(
            self.asked, plan, self.id, self.log, warnings.append, self.parts, self.began
        )

        def open_parts(rows: Sequence[feature_table.Row[Request]]) -> None:
            for row in rows:
                if row.applies(in_force):
                    self.parts.append(part := feature_table.load(row.name)(opening))
                    opened.callback(part.close)

        open_parts(feature_table.PARTS)
        for part in self.parts:
            supplied = part.supply(supplied)
        request = Launch(prepared.packed_spec, tuple(supplied), self.id, self._labels())
        fds = [fd for part in self.parts for fd in part.descriptors]
        launched = launcher.launch(request, fds, lambda: open_parts(feature_table.LATER_PARTS))
        if isinstance(launched, Launcher):
            self.launcher = launched
            opened.callback(launched.end)
            warnings += launched.warnings
            self.reporter = Reporter(self.log, self.parts, launched.enforced, warnings)
            self.plan = plan.as_opened(supplied)
            try:
                for part in self.parts:
                    part.start(launched)
            except BaseException:
                close_all(launched.sockets.values())
                launched.end()
                launched.close(wait=False)
                raise
        return launched

    def _labels(self) -> dict[str, str]:
        """Bubblewrap carries them on its command line, where `jail ps` finds them."""
        described = self._description({})
        is_scratch = self.plan.profile.workspace_mode == "scratch"
        ports = (f"{host}:{own}" for own, host in described.published.items())
        labels = {
            "JAIL_ID": self.id,
            "JAIL_PROFILE": described.profile,
            "JAIL_WORKSPACE": "(scratch)" if is_scratch else self.plan.workspace,
            "JAIL_NAME": described.name,
            "JAIL_AGENT_ID": described.agent_id,
            "JAIL_TASK_ID": described.task_id,
            "JAIL_PUBLISHED": " ".join(ports),
        }
        return {name: value for name, value in labels.items() if value}

    def _description(self, enforced: dict[str, str]) -> client.Description:
        description = client.Description(
            id=self.id,
            name=self.asked.hooks.name,
            workspace=self.plan.spec.cwd,
            enforced=enforced,
            stage=None,
            max_output=self.max_output,
            published={},
            profile=self.plan.profile.name,
            agent_id=self.asked.hooks.agent_id,
            task_id=self.asked.hooks.task_id,
            clipboard=self.plan.profile.clipboard,
        )
        for part in self.parts:
            part.describe(description)
        return description

    @property
    def can_wait(self) -> bool:
        """Whether a jail like this one can be built ahead of a call that may never come."""
        return not self.prepared.writable and all(part.can_wait for part in self.parts)

    def warm_up(self) -> None:
        """A launcher's first spawn faults in many pages, so have it fail to run a directory."""
        with host_failures("start the jail"):
            self.launcher.ask(Spawn([b"/"], {}, "/")).close()

    def has_no_news(self) -> bool:
        """False if the workspace has gained something that this jail would have to warn of."""
        with contextlib.suppress(JailError):
            self._before_use()
            return not any(part.take_warnings() for part in self.parts)
        return False

    def hand_over(self, asked: Request) -> None:
        """Give a jail that was built ahead to a caller, with its labels, callbacks and timeout."""
        if asked is not self.asked:
            self.asked, self.plan = asked, self.plan._replace(profile=asked.profile)
            self.log.relabel(asked)
        for part in self.parts:
            part.hand_over(asked)

    @property
    def max_output(self) -> int | None:
        return self.plan.profile.max_output

    @property
    def alive(self) -> bool:
        return self.launcher.alive

    def _before_use(self, *, last: bool = False) -> None:
        if not self._close_parts.alive:
            raise self.launcher.ended_error()
        with host_failures("reach the jail"):
            for part in self.parts:
                part.before_use(last)
                if part.failure:
                    raise SetupError(f"the jail has ended: {part.failure}")

    def start(self, run: client.Run, stdio: Sequence[int]) -> OwnedCommand:
        with self.launcher.begin_use() as use:
            command = self._start(run, stdio)
            command.until_started.enter_context(use.pop_all())
        return command

    def _start(self, run: client.Run, stdio: Sequence[int]) -> OwnedCommand:
        self._before_use(last=run.last)
        if account := self.plan.spec.account:  # Else the command could not open /dev/stdout.
            for fd in stdio:
                if stat.S_ISFIFO(os.fstat(fd).st_mode):
                    os.fchown(fd, *account[:2])
        if self.asked.cwd and not run.cwd:
            run = run.replace(cwd=self.asked.cwd)
        close = functools.partial(self.close, wait=False) if run.last else None
        run, login = run.replace(umask=self._umask(run.umask)), self._login(run.user)
        command = OwnedCommand(run, stdio, login, self.plan, self.launcher, self.reporter, close)
        self._commands[command.id] = command
        return command

    def running_commands(self) -> list[OwnedCommand]:
        held = (reference() for reference in self._commands.valuerefs())
        return [command for command in held if command and command.is_running]

    def _umask(self, callers: int) -> int:
        return 0o022 if self.plan.other_root else callers  # As under a container engine.

    def _login(self, user: str | None) -> Login:
        found = next(filter(None, (part.login(user) for part in self.parts)), None)
        if user is not None and found is None:
            raise ProfileError(
                f"cannot act as {user}: only a jail on an image, opened with --root or --as, "
                "has other users"
            )
        return found or Login(None, {})

    def request(self, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        with interrupts.deferred():
            if answer := self._answer_facts(request, fds):
                return answer
            with self.launcher.begin_use():
                return self._answer_use(request)

    def _answer_facts(
        self, request: Message, fds: Sequence[int]
    ) -> tuple[Message, list[int]] | None:
        """The requests that begin nothing in the jail. Rare ones import what they need."""
        match request:
            case client.DiscardOutput():
                self.launcher.offer(request, fds)
                return client.Done(), []
            case client.NewTerminal() | client.GetUsage():
                return self.launcher.call(request)
            case client.Describe():
                return self._description(self.launcher.enforced), []
            case client.GetProfile():
                import pickle

                return client.ProfileInForce(pickle.dumps(self.plan.profile)), []
            case client.Why():
                why = feature_table.load(feature_table.WHY)
                verdict = why(as_in_force(self.plan, self.parts), request.action, request.target)
                reason = verdict.reason and verdict.reason.value
                return client.Because(*verdict._replace(reason=reason)), []
            case client.Record():
                rule = {"rule": request.rule} if request.rule else {}
                self.log.write(request.action, "medium", request.outcome, request.target, **rule)
                return client.Done(), []
            case client.EndCell():
                ending = Ending(request.status, request.exit_code)
                finished = Finished(request.id, "run_python", ending, request.duration)
                finished.output = request.stdout, request.stderr
                self.reporter.review(finished, request.marks)
                report = self.reporter.report(finished, self.plan, self.plan.start_directory, None)
                return report, []
        return None

    def _answer_use(self, request: Message) -> tuple[Message, list[int]]:
        from jail.owner import files

        self._before_use()
        if isinstance(request, client.OpenFile | client.FileCall):
            ids = self._login(request.user).ids
            request = request.replace(ids=ids, umask=self._umask(request.umask))
        match request:
            case client.OpenFile():
                fd = files.open_in_jail(self.plan, self.parts, self.launcher, self.log, request)
                return client.Done(), [fd]
            case client.FileCall():
                return files.call_in_jail(self.plan, self.launcher, self.log, request), []
            case client.BeginCell():
                self.log.cell(cell_id := new_id(), request.code)
                return client.CellBegun(cell_id, self.reporter.marks()), []
        for part in self.parts:
            if answer := part.answer(request):
                return answer
        raise TypeError(f"a client cannot ask this jail for {type(request).__name__}")

    def close(self, *, wait: bool = True) -> None:
        """On return every command is gone; with `wait`, bubblewrap, launcher and cgroup too."""
        with interrupts.deferred():
            self.launcher.end()  # Even if another thread is closing the parts, we wait for this.
            try:
                self._close_parts()
            finally:
                self.launcher.close(wait=wait)

    def __enter__(self) -> "Owner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(opened: contextlib.ExitStack, opener: Opener) -> None:
    """A forked worker leaves the parts to its parent. Its descriptors go with their objects."""
    if opener.is_this_process:
        opened.close()
