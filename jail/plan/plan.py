"""The plan: one value behind the real run, --dry-run, `why` and `verify`."""

import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from jail.errors import ProfileError
from jail.features.git.plan import hidden as git_hidden
from jail.features.git.plan import planning as git
from jail.features.git.plan.repositories import Repository
from jail.features.homes import plan as home
from jail.features.images.plan import scratch
from jail.features.limits import plan as runtimes
from jail.features.network.plan import egress as network
from jail.features.network.plan import ssh
from jail.linux.landlock_rights import PathRule, Right
from jail.plan import (
    bubblewrap,
    etc,
    grants,
    host_links,
    identity,
    layout,
    mounts,
    programs,
    restrictions,
    secrets,
    system,
)
from jail.plan.draft import Draft
from jail.plan.host import Account, Host
from jail.plan.rules import Rule, Rules, decide, relocate, settle, within
from jail.policy import syscalls
from jail.policy.options import Request
from jail.policy.profile import Profile
from jail.protocol.spec import Limits, Renames, Spec, Step, StepKind, Syscalls

if TYPE_CHECKING:
    from jail.features.covers.plan.search import Searched
    from jail.features.images.plan.root import ImageRoot
    from jail.features.images.storage.store import Image


class Plan(NamedTuple):
    profile: Profile
    host: Host
    workspace: str  # On the host; `spec.cwd` is where the jail has it.
    rules: Rules
    spec: Spec
    env: dict[str, str]
    network: network.Network
    ssh_agent: ssh.Agent | None
    create: tuple[str, ...]  # Directories to make in the workspace first.
    unprotected: tuple[str, ...]
    absent: tuple[Rule, ...]  # Hidden paths that do not exist yet, under their host names.
    executed: tuple[str, ...]  # What git's settings lead to in the workspace, if that is staged.
    git_dirs: tuple[str, ...]
    git_configs: tuple[str, ...]  # Protected, but the owner saves harmless edits to them.
    outer_repository: str | None
    warnings: tuple[str, ...]
    repositories: tuple[Repository, ...] = ()  # Those whose settings were gone through.
    gitlinks: tuple[str, ...] = ()  # Where their indexes expect more, present or not.
    hidden_in_git: tuple[git_hidden.Hidden, ...] = ()
    git_caveats: git.Caveats = git.Caveats()
    loaders: frozenset[str] = frozenset()  # Executable, but not to be run as programs.
    searched: "Searched | None" = None  # What the profile's patterns looked for, if it has any.
    image: "Image | None" = None
    image_start: str | None = None
    scratch_image: "Image | None" = None  # What a fork that has no image finds in its workspace.

    @property
    def start_directory(self) -> str:
        """Where commands start, and the relative paths of file methods."""
        return self.image_start or self.spec.cwd

    @property
    def is_staged(self) -> bool:
        return self.profile.workspace_mode == "stage"


def plan(request: Request, host: Host) -> Plan:
    """A function of the request and of `host`'s answers alone."""
    profile, any_program = request.profile, request.profile.allow_exec is None
    account = host.account(request.user)
    image = _image_root(request, host, identity.inside(account))
    who = image.who if image else identity.inside(account)
    has_workspace = profile.has_host_workspace
    draft = Draft(
        host, grants.find_workspace(host, request).path, account if request.user else None
    )
    if not has_workspace and any(within(p, draft.workspace) for p in (host.home, "/usr/bin")):
        # It only anchors relative paths, and no jail is ever given a whole home directory.
        draft.tainted.clear()

    system_dirs = system.add_directories(draft)
    grants.add(draft, request, account)
    restrictions.add(draft, request)
    found = git.add(draft, profile.workspace_mode, account)
    system.add_private(draft, profile.home)
    if not image:
        etc.add_base(draft, any_program)
        identity.add(draft, who, any_program)
    if any_program:
        system.add_cpus(draft)
    secrets.add(draft)
    if profile.hide_dotenv and has_workspace:
        from jail.features.covers.plan import dotenv

        dotenv.add(draft, found)
    if profile.tools and not image:
        from jail.features.toolchains.plan import tools

        tools.add(draft, profile.tools, system_dirs)
    if profile.toolchains:
        from jail.features.toolchains.plan import on_path as toolchains

        on_path = [] if image else toolchains.add(draft, system_dirs)
    if has_git := _allows(profile, "git"):
        from jail.features.git.plan import commits as git_commits
        from jail.features.git.plan.scopes import Reach

        git_commits.add_time_zone(draft)
    allowed = programs.add(draft, profile.allow_exec or (), account)
    profile = network.without_unset_credentials(draft, profile)
    egress = network.add(draft, profile)
    agent = ssh.add(draft, request, egress.proxy_port, account)
    runtimes.add(draft, profile)
    if any_program and not image:
        etc.add_packages(draft, dict(profile.etc))
    draft.hide_barred()
    bwrap = bubblewrap.arguments(draft, who, system_dirs)
    if image:
        image.replace_system(draft)

    cwd = _mount_point(profile, draft.workspace, system_dirs) if has_workspace else system.HOME
    if profile.workspace_mode == "scratch":
        cwd = _mount_point(profile, scratch.DEFAULT_PATH, system_dirs)
        scratch.add(draft, profile, cwd)
    placed = list(relocate(draft.rules, draft.workspace, cwd if has_workspace else draft.workspace))
    if has_workspace and cwd != draft.workspace:
        from jail.plan import shadowed

        placed = shadowed.leave_out(draft, placed, cwd)
    rules = settle(mounts.place(draft, placed, cwd) if profile.mounts else placed)
    mounts.check_mount_points(draft, rules)
    hidden, caveats = tuple[git_hidden.Hidden, ...](), git.Caveats()
    if has_git:
        hidden = tuple(git_hidden.find(draft, found, rules))
        granted = _granted_variables(draft, profile)
        mounted_at = cwd if has_workspace else draft.workspace
        reach = Reach(rules, draft.workspace, mounted_at, granted, has_shell=any_program)
        caveats = git_commits.add(draft, found, reach, hidden)
    system.add_profile_files(draft, profile.etc)
    if image:
        image.add_settings(draft, rules)
    mounted = set() if image else set(system_dirs)
    steps = layout.steps(rules, dict(_own_files(draft, rules, profile)), mounted, any_program)
    landlock = layout.landlock(rules, steps, any_program)
    scratch_image = scratch.inherited(host, request.scratch_from)
    if profile.workspace_mode == "scratch" and image:
        steps = scratch.in_image(steps, cwd, rules)
    elif profile.workspace_mode == "scratch":
        steps = scratch.on_disk(steps, cwd, scratch_image)
    if image:
        steps, landlock = image.steps(draft, rules, steps), (*landlock, image.LANDLOCK)
    if agent:
        landlock += (PathRule(ssh.AGENT_SOCKET, Right.CONNECT),)
    is_staged = profile.workspace_mode == "stage"
    steps = tuple(layout.in_place(steps, rules, draft.workspace if is_staged else None))
    steps = git_hidden.adjusted(steps, hidden, rules)
    if any_program and not image:
        steps = etc.small_files_copied(host, steps, rules)
    if profile.has_lasting_home:
        steps = tuple(home.lasting(steps))
    if is_staged:
        steps = (Step(StepKind.OVERLAY, draft.workspace, layers=(draft.workspace,)), *steps)
    git_configs = git.editable_configs(draft, found)
    renames = Renames.GIT if git_configs else Renames.NONE
    if any(step.layers for step in steps):
        renames = Renames.STAGE
    disk = _disk_limit(draft, profile)
    spec = Spec(
        bwrap=bwrap,
        holder=bubblewrap.holder(draft, system_dirs),
        account=None if request.user is None else (account.uid, account.gid, account.groups),
        steps=(*steps, *system.proc_masks(host, account)),
        landlock=landlock,
        loaders=allowed.loaders,
        syscalls=Syscalls(
            profile.allow_syscalls,
            profile.deny_syscalls,
            profile.spawn,
            any_program,
            request.observe,
            renames=renames.value,
            apparent_root=profile.root,
            disk=disk,
            has_devices=bool(profile.devices),
            ids=None if profile.root else (who.uid, who.gid),
        ),
        limits=_limits(profile)._replace(disk=disk),
        require=_required_layers(profile),
        cwd=cwd,
        listen=(*profile.ports, *filter(None, [egress.proxy_port])),
        agent_socket=ssh.AGENT_SOCKET if agent else None,
    )
    search_path = _search_path(draft, rules, allowed, any_program)
    if profile.toolchains and any_program:
        draft.warnings += toolchains.substitutions(draft, rules, on_path, search_path)
    return Plan(
        profile=profile,
        host=host,
        workspace=draft.workspace,
        rules=rules,
        spec=spec,
        env=_environment(draft, profile, who, search_path, image),
        network=egress,
        ssh_agent=agent and agent._replace(signing_key=draft.signing_key),
        create=tuple(draft.create),
        unprotected=tuple(draft.unprotected),
        absent=tuple(draft.absent),
        executed=tuple(dict.fromkeys(draft.executed)),
        git_dirs=tuple(found.git_dirs),
        git_configs=git_configs,
        outer_repository=git.enclosing_repository(draft) if has_workspace else None,
        warnings=tuple(draft.warnings),
        repositories=tuple(found.repositories),
        gitlinks=tuple(found.gitlinks),
        hidden_in_git=hidden,
        loaders=frozenset(draft.loaders),
        searched=draft.searched,
        scratch_image=scratch_image,
        image=image.image if image else None,
        image_start=image.start_directory(cwd) if image else None,
        git_caveats=caveats if found.can_write else git.Caveats(),
    )


def _image_root(request: Request, host: Host, who: Account) -> "ImageRoot | None":
    if request.profile.image is not None:
        from jail.features.images.plan.root import ImageRoot

        return ImageRoot(request, host, who)
    if request.profile.root:
        raise ProfileError("--root (image.root) works only with an image: add --image NAME")
    return None


def _required_layers(profile: Profile) -> tuple[str, ...]:
    if syscalls.TRACING.intersection(profile.allow_syscalls):
        return (*profile.require, "landlock")
    return profile.require


def _allows(profile: Profile, program: str) -> bool:
    return profile.allow_exec is None or program in map(os.path.basename, profile.allow_exec)


def _mount_point(profile: Profile, workspace: str, system_dirs: list[str]) -> str:
    target = profile.mount_at
    taken = (*system_dirs, *system.DIRECTORIES, "/proc", "/dev", "/etc", system.HOME)
    if target and any(within(target, path) or within(path, target) for path in taken):
        raise ProfileError(f"workspace.mount_at: {target} collides with a system directory")
    return target or workspace


def _own_files(draft: Draft, rules: Rules, profile: Profile) -> Iterator[tuple[str, Step]]:
    """The jail's own files and links. Links from its home let `~/path` reach a grant."""
    links, made = host_links.for_the_jail(draft, rules), bubblewrap.top_links(draft)
    links = {link: text for link, text in links.items() if link not in made}
    reachable = [*links, *(rule.path for rule in rules.values() if rule.from_host)]
    for path in reachable:
        if path in draft.not_in_home:
            continue
        if within(path, draft.host.home) and draft.host.home != system.HOME:
            links.setdefault(system.HOME + path.removeprefix(draft.host.home.rstrip("/")), path)
    if profile.has_lasting_home:
        links = home.GIT_LINKS | links
    yield from ((path, Step(StepKind.LINK, path, text)) for path, text in links.items())
    for path, text in draft.files.items():
        yield path, Step(draft.file_kinds.get(path, StepKind.FILE), path, text)


def _disk_limit(draft: Draft, profile: Profile) -> int | None:
    if profile.image or profile.has_lasting_home or profile.workspace_mode in ("stage", "scratch"):
        return profile.disk
    if profile.disk:
        draft.warnings.append(
            "limits.disk bounds nothing here: it covers a stage, a scratch workspace, a home that "
            "lasts and an image's layer, but not the host's own directories"
        )
    return None


def _limits(profile: Profile) -> Limits:
    tmp_size = profile.tmp_size
    if profile.memory:  # /tmp counts as memory, and when it is full `rm` must still run.
        tmp_size = min(tmp_size or profile.memory, profile.memory * 3 // 4)
    limits = (profile.memory, profile.cpus, profile.processes, profile.open_files)
    return Limits(*limits, profile.file_size, tmp_size)


def _search_path(
    draft: Draft, rules: Rules, allowed: programs.Allowed, any_program: bool
) -> list[str]:
    """The caller's PATH, less what the jail cannot see or, under an allowlist, must not trust."""
    if not any_program:
        system_first = [e for e in system.DEFAULT_PATH if stat.S_ISDIR(draft.host.resolve(e).mode)]
        return list(dict.fromkeys([*allowed.directories, *system_first]))
    holders = {os.path.dirname(path) for path in (*rules, *draft.links)}
    entries = []
    for entry in dict.fromkeys([*draft.host.search_path(), *system.DEFAULT_PATH]):
        found = draft.host.resolve(entry)
        rule = decide(rules, found.path)
        if found.is_dir and ((rule and rule.from_host) or found.path in holders):
            entries.append(entry)
    return entries


def _environment(
    draft: Draft, profile: Profile, who: Account, path: list[str], image: "ImageRoot | None"
) -> dict[str, str]:
    env = {
        "PATH": ":".join(path),
        "HOME": system.HOME,
        "USER": who.name,
        "LOGNAME": who.name,
        "LANG": "C.UTF-8",
        "TMPDIR": "/tmp",
    }
    granted = (image.variables(draft) if image else {}) | _granted_variables(draft, profile)
    env |= draft.variables | runtimes.with_options(draft, granted)
    return env | {c.env: c.placeholder for c in profile.credentials}


def _granted_variables(draft: Draft, profile: Profile) -> dict[str, str]:
    kept = {name: draft.host.variable(name) for name in profile.env_keep}
    return {n: value for n, value in kept.items() if value is not None} | dict(profile.env_set)
