"""The owner of one jail: it holds the plan, proxy, credentials, covers, stage and audit log.

For an ordinary jail it lives in the calling process, and for a named one in a process of its own.
"""

import contextlib
import os
import stat
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jail import interrupts
from jail.client.link import Link
from jail.errors import SetupError, host_failures
from jail.features.audit.owner import Audit, new_id, recorder
from jail.features.covers.owner.part import Covers
from jail.features.git.owner.workspace_watch import WorkspaceWatch
from jail.owner import launcher, planner, requests
from jail.owner.command import OwnedCommand
from jail.owner.launcher import Launcher
from jail.plan.plan import Plan
from jail.policy.options import Request
from jail.protocol.client import Run
from jail.protocol.launcher import Launch, PathMoved
from jail.protocol.message import Message
from jail.protocol.spec import Supplied

if TYPE_CHECKING:
    from jail.features.explain.owner.tracing import Trace
    from jail.features.images.owner.layer import OpenLayer
    from jail.features.network.owner.part import Network
    from jail.features.stage.owner import OpenStage

_ATTEMPTS = 8
_NO_ASSISTANCE = (
    "a container manager holds the one seccomp listener, so git cannot save branch tracking, a "
    "stage cannot rename the host's directories, and chmod cannot set a directory's set-gid bit"
)


class Owner(Link):
    plan: Plan
    audit: Audit
    covers: Covers
    launcher: Launcher
    network: "Network | None"
    stage: "OpenStage | None"
    layer: "OpenLayer | None" = None

    def __init__(self, asked: Request) -> None:
        self.asked, self.id, self._opener = asked, new_id(), os.getpid()
        self._needs_last_look = False
        self._warnings: list[str] = []
        self.trace: Trace | None = None
        with interrupts.deferred(), host_failures("start the jail"):
            if asked.observe and asked.hooks.observations is None:
                from jail.features.explain.owner import tracing

                self.trace = tracing.Trace()
            self._build()
            self.workspace_watch = WorkspaceWatch(self.plan)
            self._warnings[:0] = self.plan.warnings
            if self.stage:
                self._warnings += self.stage.warnings
            if self.plan.spec.syscalls.renames and not self.launcher.has_gate:
                self._warnings.append(_NO_ASSISTANCE)

    def _build(self) -> None:
        # Other programs may be changing the workspace, so a plan can be stale when it arrives.
        for attempt in range(_ATTEMPTS):
            with contextlib.ExitStack() as parts:
                launched = self._launch(planner.prepared(self.asked, afresh=attempt > 0), parts)
                if isinstance(launched, Launcher):
                    self._close_parts = weakref.finalize(self, parts.pop_all().close)
                    return
        if isinstance(launched, PathMoved):
            raise SetupError(f"{launched.path} kept changing while the jail was being built")
        raise SetupError("the launcher keeps dying; try `jail doctor`")

    def _launch(
        self, prepared: planner.Prepared, parts: contextlib.ExitStack
    ) -> Launcher | PathMoved | None:
        """`parts` closes in reverse: first the jail, then its proxy, its stage and its covers."""
        self.plan = prepared.plan
        self.audit = Audit(self.asked, self.plan, self.id)
        self.covers = Covers(self.asked, prepared, self.audit)
        parts.callback(self.covers.close)
        self.stage = self.network = None
        supplied = Supplied()
        if self.plan.image or self.plan.profile.workspace_mode == "scratch":
            from jail.features.images.owner.layer import OpenLayer

            self.layer = OpenLayer(self.plan, self.id)
            parts.callback(self.layer.close)
            supplied = supplied._replace(layer_directory=self.layer.directory)
        if self.plan.profile.root:
            from jail.features.images.owner import apparent_root

            if objection := apparent_root.objection(self.plan):
                self._warnings.append(objection)
            supplied = supplied._replace(overrides_modes=objection is None)
        if self.plan.is_staged:
            from jail.features.stage.owner import OpenStage

            records = None if self.asked.hooks.verifying else self.audit.recorder
            self.stage = OpenStage(self.plan, self.id, records, self.asked.hooks.resume)
            parts.callback(self.stage.finish)
            supplied = supplied._replace(upper_directory=self.stage.stored.directory)
        if self.plan.profile.has_lasting_home:
            from jail.features.homes.owner import OpenHome

            home = OpenHome(self.plan, f"verify-{self.id}" if self.asked.hooks.verifying else None)
            parts.callback(home.close)
            self._warnings += home.warnings
            supplied = supplied._replace(home_directory=home.stored.files)
        if self.plan.profile.has_network or self.plan.ssh_agent:
            from jail.features.network.owner.part import Network

            self.network = Network(self.plan, self.asked, self.audit)
            parts.callback(self.network.close)
            supplied = supplied._replace(
                authority=self.network.authority, java_store=self.network.java_store
            )
        request = Launch(prepared.packed_spec, tuple(supplied), self._labels())
        trace = self.trace.fd if self.trace else self.asked.hooks.observations
        launched = launcher.launch(request, trace)
        if isinstance(launched, Launcher):
            self.launcher = launched
            parts.callback(launched.end)
            self.covers.start(launched, self.id)
            if self.network:
                self.network.start(launched)
        return launched

    def _labels(self) -> dict[str, str]:
        """Bubblewrap carries them on its command line, where `jail ps` finds them."""
        hooks, profile = self.asked.hooks, self.plan.profile
        is_scratch = profile.workspace_mode == "scratch"
        labels = {
            "JAIL_ID": self.id,
            "JAIL_PROFILE": profile.name,
            "JAIL_WORKSPACE": "(scratch)" if is_scratch else self.plan.workspace,
            "JAIL_NAME": hooks.name,
            "JAIL_AGENT_ID": hooks.agent_id,
            "JAIL_TASK_ID": hooks.task_id,
            "JAIL_PUBLISHED": " ".join(f"{host}:{own}" for own, host in self.published.items()),
        }
        return {name: value for name, value in labels.items() if value}

    def adjust(self, asked: Request) -> None:
        """Give an unused jail other labels and callbacks, timeout and `max_output`."""
        self.asked, self.plan = asked, self.plan._replace(profile=asked.profile)
        self.audit.recorder = recorder(asked, self.plan.host.state_dir, self.id)
        if self.stage:
            self.stage.relabel(self.audit.recorder)

    @property
    def published(self) -> dict[int, int]:
        return self.network.published if self.network else {}

    @property
    def plan_with_layer(self) -> Plan:
        """For explanations: its image has what commands have installed or deleted by now."""
        if self.layer is None or (image := self.plan.image) is None:
            return self.plan
        return self.plan._replace(image=image._replace(layers=(self.layer.upper, *image.layers)))

    @property
    def max_output(self) -> int | None:
        return self.plan.profile.max_output

    @property
    def alive(self) -> bool:
        return self.launcher.alive

    def prepare(self, *, last: bool = False) -> None:
        """Call before each use. Cheap unless the host has replaced a hidden or protected path."""
        if not self._close_parts.alive:
            raise self.launcher.ended_error()
        self._needs_last_look = not last
        if self.layer and self._opener == os.getpid():
            with self.layer.copying:  # Nothing new may begin while the jail is paused.
                pass
        with host_failures("reach the jail"):
            self.covers.catch_up()

    def start(self, run: Run, stdio: Sequence[int]) -> OwnedCommand:
        self.prepare(last=run.last)
        if account := self.plan.spec.account:  # Else the command could not open /dev/stdout.
            for fd in stdio:
                if stat.S_ISFIFO(os.fstat(fd).st_mode):
                    os.fchown(fd, *account[:2])
        return OwnedCommand(self, run, stdio)

    def request(self, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
        with interrupts.deferred():
            return requests.answer(self, request, fds)

    def take_warnings(self) -> list[str]:
        """What the user has not been told yet."""
        warnings, self._warnings = self._warnings, []
        return warnings + self.covers.take_warnings()

    def close(self, *, wait: bool = True) -> None:
        """On return every command is gone; with `wait`, bubblewrap, launcher and cgroup too."""
        with interrupts.deferred():
            self.launcher.end()  # Even if another thread is closing the parts, we wait for this.
            self._close_parts()
            self.launcher.close(wait=wait)
            if self._needs_last_look and self._opener == os.getpid():
                self._needs_last_look = False  # A server may have written since its command ended.
                self.audit.executed_changed(self.workspace_watch.check(thorough=True))

    def __enter__(self) -> "Owner":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
