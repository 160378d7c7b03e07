"""Where each feature joins the core, in which order, and for which jails.

The core imports no feature. It loads those that this table names for the jail at hand, so a jail
pays only for what it uses. Each name is that of a class or function below `jail.features`.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from jail.protocol.spec import Spec, StepKind

if TYPE_CHECKING:
    from jail.policy.options import Request

Subject = TypeVar("Subject")


class Row(NamedTuple, Generic[Subject]):
    name: str
    applies: Callable[[Subject], object]
    or_file: str | None = None  # It also applies if the workspace has a file of this name.


def load(name: str) -> Any:
    module, _, attribute = f"jail.features.{name}".rpartition(".")
    return getattr(__import__(module, fromlist=[attribute]), attribute)


def always(_: object) -> bool:
    return True


def _may_run(request: Request, program: str) -> bool:
    allowed = request.profile.allow_exec
    return allowed is None or program in map(os.path.basename, allowed)


def _uses_git(request: Request) -> bool:
    """A jail that cannot run git could still write what the host's git runs."""
    profile = request.profile
    writes = profile.workspace_mode in ("write", "stage") or profile.writable or profile.mounts
    return bool(writes) or _may_run(request, "git")


def _keeps_checkpoints(request: Request) -> bool:
    """A stage needs none, and `apply` keeps what it replaces."""
    is_live = request.profile.workspace_mode == "write"
    return is_live and request.profile.checkpoint and not request.hooks.verifying


def _has_agent_settings(request: Request) -> bool:
    named = (*request.profile.settings, *request.profile.tools)
    return not {"claude", "codex", "gemini"}.isdisjoint(named)


def _hides_secrets(request: Request) -> bool:
    return request.profile.hide_dotenv and request.profile.has_host_workspace


def _may_see_logins(request: Request) -> bool:
    profile = request.profile
    return profile.hide_dotenv and bool(
        profile.has_host_workspace or profile.readable or profile.mounts
    )


def _is_scratch(request: Request) -> bool:
    return request.profile.workspace_mode == "scratch"


def _has_step(kind: StepKind) -> Callable[[Spec], bool]:
    return lambda spec: any(step.kind == kind for step in spec.steps)


# Planning: each is a `plan.planner.Planner`. In every phase they are called in this order.
PLANNERS: tuple[Row[Request], ...] = (
    Row("images.plan.scratch.ScratchPlanner", _is_scratch),
    Row(
        "images.plan.root.ImagePlanner", lambda r: r.profile.image is not None or r.profile.has_root
    ),
    Row("covers.plan.planning.CoverPlanner", always),
    Row("secrets.plan.planning.SecretPlanner", lambda r: _hides_secrets(r) and not r.is_open),
    Row("secrets.plan.git_logins.LoginPlanner", lambda r: _may_see_logins(r) and not r.is_open),
    Row("git.plan.planning.GitPlanner", _uses_git, or_file=".git"),
    Row("git.plan.passed_settings.CommitPlanner", lambda r: _may_run(r, "git")),
    Row("toolchains.plan.tools.ToolPlanner", lambda r: r.profile.tools),
    Row("toolchains.plan.on_path.ToolchainPlanner", lambda r: r.profile.toolchains),
    Row(
        "network.plan.egress.ProxyPlanner", lambda r: r.profile.has_network or r.profile.deny_hosts
    ),
    Row("packages.plan.planning.PackagePlanner", lambda r: "packages" in r.profile.settings),
    Row("agent_settings.plan.planning.AgentPlanner", _has_agent_settings),
    Row("network.plan.ssh.SshPlanner", lambda r: r.profile.ssh_agent or _may_run(r, "ssh")),
    Row("limits.plan.LimitPlanner", always),
    Row("homes.plan.HomePlanner", lambda r: r.profile.has_lasting_home),
    Row("stage.plan.StagePlanner", lambda r: r.profile.workspace_mode == "stage"),
)

# The owner: it opens the `owner.part.Log`, and then each `owner.part.Part` in this order. It closes
# them in reverse, once the jail has ended.
LOG = "audit.owner.Audit"
PARTS: tuple[Row[Request], ...] = (
    Row("explain.owner.tracing.Trace", lambda r: r.observe),
    Row("covers.owner.part.Covers", always),
    Row("secrets.login_guard.LoginGuard", _may_see_logins),
    Row("secrets.owner.Secrets", _hides_secrets),
    Row("images.owner.layer.OpenLayer", lambda r: r.profile.image is not None or _is_scratch(r)),
    Row("stage.owner.OpenStage", lambda r: r.profile.workspace_mode == "stage"),
    Row("homes.owner.OpenHome", lambda r: r.profile.has_lasting_home),
    Row(
        "agent_settings.owner.BroughtSettings",
        lambda r: r.profile.has_lasting_home and _has_agent_settings(r),
    ),
    Row("loopback.owner.part.NameServer", always),
    Row("network.owner.part.Network", lambda r: r.profile.has_network or r.profile.ssh_agent),
)
# These give the launcher nothing, so they are loaded and opened while it builds the jail.
LATER_PARTS: tuple[Row[Request], ...] = (
    Row("packages.owner.Causes", lambda r: "packages" in r.profile.settings),
    Row("git.owner.part.PrivateRepositories", _uses_git),
    Row("checkpoints.owner.Checkpoints", _keeps_checkpoints),
    Row("images.owner.foreign.ForeignDirectories", lambda r: r.profile.has_root),
    Row("images.owner.users.Users", lambda r: r.profile.has_root),
)
# It loads these two only when a client asks why, and when a command has failed.
WHY = "explain.owner.why.deciding_rule"
HINTS = "explain.owner.inference.with_hints"
# The command line: what lists an option's values for a shell that completes them.
OPTION_VALUES = {
    "home": "homes.cli.home_names",
    "image": "images.cli.image_names",
    "resume": "stage.cli.resumable",
}

# The fork server: each is a `server.helper.Helper`, made once for all of the server's jails.
HELPERS: tuple[Row[Spec], ...] = (
    Row("limits.server.helper.LimitHelper", always),
    Row("covers.server.keeper.CoverHelper", always),
    Row("images.server.helper.LayerHelper", lambda s: s.image or _has_step(StepKind.SCRATCH)(s)),
    Row("renames.server.RenameHelper", lambda s: s.syscalls.renames),
)

# The launcher: each is a `launcher.job.LaunchStep`. In every phase they are called in this order.
LAUNCH_STEPS: tuple[Row[Spec], ...] = (
    # First, since the tracer must stay outside the jail's cgroup.
    Row("explain.launcher_setup.TraceStep", lambda s: s.syscalls.observe),
    Row("limits.launcher_setup.step.LimitStep", always),
    Row("images.launcher_setup.root.ImageStep", lambda s: s.image),
    Row("images.launcher_setup.scratch.ScratchStep", _has_step(StepKind.SCRATCH)),
    Row("secrets.launcher_setup.MaskStep", lambda s: s.mask),
    Row("stage.launcher_setup.StageStep", lambda s: s.overlay),
    Row("homes.launcher_setup.HomeStep", _has_step(StepKind.HOME)),
    Row("loopback.launcher_setup.LoopbackStep", always),
    Row("network.launcher_setup.NetworkStep", lambda s: s.listen or s.agent_socket),
    Row("renames.launcher_setup.RenameStep", lambda s: s.syscalls.renames),
)
