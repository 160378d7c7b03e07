"""Making a plan, phase by phase. In each, the core does its share and then every `Planner`."""

from collections.abc import Iterator

from jail import feature_table
from jail.facts import Facts
from jail.plan import (
    bubblewrap,
    environment,
    etc,
    grants,
    host_links,
    identity,
    layout,
    mounts,
    programs,
    restrictions,
    secrets,
    shadowed,
    system,
)
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import relocate, settle, within
from jail.policy import syscalls
from jail.policy.options import Request
from jail.policy.profile import Profile
from jail.protocol.spec import Limits, Spec, Step, StepKind, Syscalls


def plan(request: Request, host: Host) -> Plan:
    """A function of the request and of `host`'s answers alone. It writes nothing."""
    draft = JailDraft(request, host, grants.find_workspace(host, request).path)
    planners = list(_planners(draft))
    _add_grants(draft, planners)
    _add_defaults(draft, planners)
    allowed = _add_programs(draft)
    bwrap = bubblewrap.arguments(draft, draft.who, draft.system_dirs)
    _settle(draft, planners)
    _add_files(draft, planners)
    draft.search_path = environment.search_path(draft, allowed)
    spec = _spec(draft, planners, bwrap, allowed)
    return _conclude(draft, planners, spec)


def _planners(draft: JailDraft) -> Iterator[Planner]:
    for name, applies, file in feature_table.PLANNERS:
        has_file = file and draft.host.resolve(f"{draft.workspace}/{file}").is_file
        if has_file or applies(draft.request):
            yield feature_table.load(name)(draft)


def _add_grants(draft: JailDraft, planners: list[Planner]) -> None:
    holds_too_much = any(within(path, draft.workspace) for path in (draft.host.home, "/usr/bin"))
    if holds_too_much and not draft.profile.has_host_workspace:
        # It only anchors relative paths, and no jail is ever given a whole home directory.
        draft.tainted.clear()
    draft.system_dirs = system.add_directories(draft)
    grants.add(draft, draft.request, draft.account)
    restrictions.add(draft, draft.request)
    for planner in planners:
        planner.add_grants()


def _add_defaults(draft: JailDraft, planners: list[Planner]) -> None:
    system.add_private(draft, draft.profile.home)
    if draft.other_root is None:
        etc.add_base(draft, draft.any_program)
        identity.add(draft, draft.who, draft.any_program)
    if draft.any_program:
        system.add_cpus(draft)
    is_searched = draft.profile.hide_dotenv and draft.profile.has_host_workspace
    secrets.add(draft, with_dotenv=not is_searched)
    for planner in planners:
        planner.add_defaults()


def _add_programs(draft: JailDraft) -> programs.Allowed:
    allowed = programs.add(draft, draft.profile.allow_exec or (), draft.account)
    if draft.any_program and draft.other_root is None:
        etc.add_packages(draft, dict(draft.profile.etc))
    draft.hide_barred()
    return allowed


def _settle(draft: JailDraft, planners: list[Planner]) -> None:
    """Move each rule to the path that it has in the jail, and keep one rule for each path."""
    for planner in planners:
        planner.before_settling()
    placed = draft.rules
    if draft.profile.has_host_workspace:
        draft.cwd = system.workspace_path(draft.profile, draft.workspace, draft.system_dirs)
        if draft.cwd != draft.workspace:
            moved = list(relocate(placed, draft.workspace, draft.cwd))
            placed = shadowed.leave_out(draft, moved, draft.cwd)
    draft.settled = settle(mounts.place(draft, placed, draft.cwd))
    mounts.check_mount_points(draft, draft.settled)


def _add_files(draft: JailDraft, planners: list[Planner]) -> None:
    for planner in planners:
        planner.add_files()
    system.add_profile_files(draft, draft.profile.etc)
    for planner in planners:
        planner.adjust_files()


def _spec(
    draft: JailDraft, planners: list[Planner], bwrap: tuple[str, ...], allowed: programs.Allowed
) -> Spec:
    profile, rules, account = draft.profile, draft.settled, draft.account
    mounted = set() if draft.other_root else set(draft.system_dirs)
    steps = layout.steps(rules, dict(_own_files(draft)), mounted, draft.any_program)
    landlock = layout.landlock(rules, steps, draft.any_program)
    staged = draft.workspace if profile.workspace_mode == "stage" else None
    steps = tuple(layout.in_place(steps, rules, staged))
    if draft.any_program and draft.other_root is None:
        steps = etc.small_files_copied(draft.host, steps, rules)
    spec = Spec(
        bwrap=bwrap,
        holder=bubblewrap.holder(draft, draft.system_dirs),
        account=None if draft.request.user is None else (account.uid, account.gid, account.groups),
        steps=steps,
        landlock=landlock,
        loaders=allowed.loaders,
        syscalls=_syscalls(draft),
        limits=_limits(profile),
        require=_required(profile),
        cwd=draft.cwd,
    )
    for planner in planners:
        spec = planner.adjust_spec(spec)
    # On an image, renaming one of its directories gives EXDEV, as under a container engine.
    if spec.overlay or (not spec.image and any(step.layers for step in spec.steps)):
        spec = spec.with_syscalls(renames=True)
    if spec.syscalls.root and not spec.writable_on_host:
        spec = spec.with_syscalls(set_id=True)
    return spec._replace(steps=(*spec.steps, *system.proc_masks(draft.host, account)))


def _conclude(draft: JailDraft, planners: list[Planner], spec: Spec) -> Plan:
    made = Plan(
        profile=draft.profile,
        host=draft.host,
        workspace=draft.workspace,
        start_directory=draft.start_directory or draft.cwd,
        rules=draft.settled,
        spec=spec,
        env=environment.variables(draft),
        fixed_env=draft.fixed_variables,
        create=tuple(draft.create),
        notes=tuple(draft.notes),
        unprotected=tuple(draft.unprotected),
        absent=tuple(draft.absent),
        loaders=frozenset(draft.loaders),
        warnings=tuple(dict.fromkeys(draft.warnings)),
        other_root=draft.other_root,
        facts=Facts(),
    )
    for planner in planners:
        planner.conclude(made)
    return made


def _own_files(draft: JailDraft) -> Iterator[tuple[str, Step]]:
    for path, text in (draft.own_links | host_links.to_grants(draft, draft.settled)).items():
        yield path, Step(StepKind.LINK, path, text)
    for path, text in draft.files.items():
        yield path, Step(draft.file_kinds.get(path, StepKind.FILE), path, text)


def _syscalls(draft: JailDraft) -> Syscalls:
    profile = draft.profile
    return Syscalls(
        profile.allow_syscalls,
        profile.deny_syscalls,
        profile.spawn,
        draft.any_program,
        draft.request.observe,
        has_devices=bool(profile.devices),
        ids=(draft.who.uid, draft.who.gid),
    )


def _limits(profile: Profile) -> Limits:
    tmp_size = profile.tmp_size
    if profile.memory:  # /tmp counts as memory, and when it is full `rm` must still run.
        tmp_size = min(tmp_size or profile.memory, profile.memory * 3 // 4)
    limits = (profile.memory, profile.cpus, profile.processes, profile.open_files)
    return Limits(*limits, profile.file_size, tmp_size)


def _required(profile: Profile) -> tuple[str, ...]:
    if syscalls.TRACING.intersection(profile.allow_syscalls):
        return (*profile.require, "landlock")
    return profile.require
