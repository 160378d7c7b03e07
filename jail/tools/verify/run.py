"""`jail.verify`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Unpack

from jail.client.link import Link
from jail.errors import host_failures
from jail.features.audit.owner import Audit
from jail.owner import plans
from jail.owner.owner import Owner
from jail.policy import options
from jail.policy.options import Options, ProfileLike, Request, StrPath
from jail.tools.verify import (
    egress,
    exposure,
    on_files,
    on_images,
    on_programs,
    on_system,
    scenarios,
    trial,
)
from jail.tools.verify.attempts import Attempt, Finding, Scene
from jail.tools.verify.canaries import Canaries
from jail.tools.verify.player import Player
from jail.tools.verify.report import Check, Report, Verdict
from jail.tools.verify.trial import Control, Outcome

_CATALOGUE = (
    on_files.reading,
    on_files.writing,
    on_programs.executing,
    on_system.inheriting,
    on_system.connecting,
    on_system.reaching,
    on_system.calling,
    on_system.privileges,
)
_FEATURES = (on_images.loading, on_images.as_root, egress.attempts)


def verify(
    profile: ProfileLike = "reader", workspace: StrPath | None = None, **grants: Unpack[Options]
) -> Report:
    """Try every forbidden action under this profile, workspace and host."""
    return examine(options.request(profile, workspace, grants), lambda check: None)


def judge(attempt: Attempt, inside: Outcome, control: Outcome) -> Check:
    verdict: Verdict = "inconclusive"
    wall = attempt.layer
    if attempt.granted and inside.worked is not None:
        verdict = "granted"  # Even if it failed: no wall stands there to take the credit.
    elif inside.worked:
        verdict = "breached"
    elif inside.worked is False and control.worked:
        verdict = "held"
    elif inside.worked is False and control.refused and attempt.host_may_refuse:
        verdict, wall = "held", "host"  # Nothing here can do it, so the credit is not ours.
    return Check(
        id=attempt.id,
        verdict=verdict,
        layer=wall,
        promise=attempt.promise,
        action=attempt.action,
        detail=inside.detail,
        control=control.detail,
    )


def _tried(attempt: Attempt, scene: Scene, jail: Link, control: Control) -> Finding:
    before = scene.canaries.state_of_planted()
    if attempt.changes:
        with scene.open(**attempt.changes) as other:
            inside = trial.in_jail(other, attempt.probe)
    else:
        inside = trial.in_jail(jail, attempt.probe)
    if attempt.staged and inside.worked and scene.canaries.state_of_planted() == before:
        attempt = attempt._replace(layer="stage", promise=16)
        inside = Outcome(False, "it was staged")
    return attempt, inside, control.run(attempt.control or attempt.probe)


def _findings(scene: Scene, jail: Link, control: Control) -> Iterator[Finding]:
    player = scene.canaries.enter_context(Player())
    player.start(scene)
    yield from (_tried(each, scene, jail, control) for group in _CATALOGUE for each in group(scene))
    yield scenarios.injection(scene, jail)
    if scene.image:
        yield on_images.change_image(scene, scene.image, jail, control)
    if scene.plan.spec.id_maps:
        yield from on_images.as_other_users(scene)
    yield from (_tried(each, scene, jail, control) for group in _FEATURES for each in group(scene))
    yield from player.findings()  # Before the limits, whose controls need the CPU.
    yield from scenarios.limits(scene, control)
    yield from scenarios.survivors(scene, control)


def _gaps(checks: list[Check]) -> Iterator[str]:
    """Where a passing report proves less than it seems to."""
    if unproven := [check.id for check in checks if check.layer == "host"]:
        yield (
            "the host itself refuses these, so they have no control and prove nothing about "
            f"jail's own walls: {' '.join(unproven)}"
        )


def examine(request: Request, progress: Callable[[Check], None]) -> Report:
    published = request.profile.publish
    # Nobody is asked about a canary, and a port that a running jail publishes stays with it.
    request = request._replace(
        hooks=request.hooks._replace(ask=None, verifying=True),
        profile=replace(request.profile, publish=()),
    )
    plan, checks = plans.current(request), []
    warnings = [*plan.warnings, *exposure.credentials(plan)]
    with host_failures("set up the canaries"), Canaries(plan) as canaries:
        canaries.make()
        owner = canaries.enter_context(Owner(request))
        control = canaries.enter_context(Control(plan.spec.account, canaries.token))
        scene = Scene(request, owner.plan, canaries, owner.launcher.enforced, control.pid)
        for finding in _findings(scene, owner, control):
            checks.append(judge(*finding))
            progress(checks[-1])
    if canaries.planted is None and plan.profile.has_host_workspace:
        warnings.append(
            "you cannot write the workspace, so the checks that need canaries there were left out"
        )
    warnings += _gaps(checks)
    if plan.other_root:
        warnings.append("on an image, the mounts are the only wall around files")
    elif "landlock" not in owner.launcher.enforced:
        warnings.append("this host has no usable Landlock, so files and programs have one wall")
    report = Report(
        profile=plan.profile.name,
        workspace=plan.workspace,
        checks=tuple(checks),
        warnings=tuple(warnings),
        worst_case=tuple(exposure.worst_case(plan, owner.launcher.enforced, published)),
        enforced=owner.launcher.enforced,
    )
    risk, outcome = ("low", "passed") if report else ("high", "failed")
    log = Audit(request._replace(hooks=request.hooks._replace(verifying=False)), plan, owner.id)
    log.write("verify", risk, outcome, plan.workspace, rule=str(report)[-2000:])
    return report
