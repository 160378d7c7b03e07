"""`jail unit`."""

import os
import pwd
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any

import click

import jail
from jail import places
from jail.errors import ProfileError
from jail.plan import own_code, untrusted
from jail.plan.draft import Draft
from jail.plan.host import Host
from jail.plan.rules import within
from jail.policy.options import Request, command as checked_command
from jail.policy.profile import Profile
from jail.policy.values import Mount
from jail.terminal import console, options
from jail.tools.unit import text as units

_ACCOUNT_FOR_ROOT = "jail-worker"
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASS(WORD|WD|PHRASE)|APIKEY|CREDENTIAL|(^|_)(PASS|KEY))S?(_|$)", re.IGNORECASE
)


@click.command(context_settings=options.TAKES_A_COMMAND)
@options.jail_options()
@click.option("--name", required=True, metavar="NAME", help="The unit's. NAME@ makes a template.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_context
def unit(ctx: click.Context, /, name: str, command: tuple[str, ...], **given: Any) -> None:
    """Print a hardened systemd unit that verifies the jail and then runs COMMAND in it.

    --user names the service's account, and needs no root here. It defaults to you, or for root to
    jail-worker. Each instance of a template works in its own directory below the workspace.
    """
    checked_command(command)
    _refuse_secrets(given["env"])
    name, user = units.checked_name(name), units.checked_user(given["user"] or _default_user())
    request = options.request(given | {"user": None})
    workspace = os.path.normpath(request.workspace)
    if name.endswith("@"):
        workspace = os.path.join(workspace, units.INSTANCE)
    settled = {"user": None, "workspace": workspace, "profile": _profile(given["profile"], request)}
    program = _program()
    readable, writable = _paths(request.profile, workspace, user)
    ours = (program[0], os.path.realpath(program[0]), os.path.abspath(jail.__file__))
    service = units.Service(
        name=name,
        user=user,
        jail=program,
        options=tuple(_words(ctx.command.params, given | settled)),
        command=command,
        profile=request.profile,
        readable=(*readable, *ours, *filter(os.path.isabs, command[:1])),
        writable=writable,
    )
    console.show_lines(units.text(service))
    if image := request.profile.image:
        archive = units.image_archive(image)
        console.say(
            f"the unit imports {archive}; make that with `jail images export {shlex.quote(image)} "
            f"image.tar && sudo install -D -m 644 image.tar {archive}`"
        )
    if any(within(path, grant) for path in ours for grant in writable):
        console.say("warning: jail is installed where this unit can write; install it elsewhere")
    draft = Draft(Host(), "/nonexistent", None)
    for path in (*ours, *own_code.paths(), *request.profile.sources):
        if tree := draft.earlier_tree(draft.host.resolve(path)):
            console.say(f"warning: this unit relies on {path}, and {untrusted.reason(tree)}")
            break


def _words(parameters: list[click.Parameter], values: dict[str, Any]) -> Iterator[str]:
    """The command line that gives these options these values."""
    for option in parameters:
        value = values.get(option.name or "")
        if isinstance(option, click.Option) and value is not None and value is not False:
            flag = max(option.opts, key=len)
            for each in value if option.multiple else [value]:
                yield from [flag] if option.is_flag else [flag, str(each)]


def _refuse_secrets(entries: tuple[str, ...]) -> None:
    for name, _, value in (entry.partition("=") for entry in entries):
        if value and _SECRET_NAME.search(name):
            raise ProfileError(
                f"--env {name}=... looks like a secret, and every user can read a unit; pass "
                f"--env {name} and put the value in the unit's EnvironmentFile"
            )


def _default_user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name if os.getuid() else _ACCOUNT_FOR_ROOT
    except KeyError:
        return str(os.getuid())


def _profile(given: str, request: Request) -> str:
    """A name only where it will mean the same file to the service."""
    source = request.profile.sources[-1]
    is_shared = os.path.dirname(source) in places.profile_dirs()[1:]
    return given if is_shared and given == request.profile.name else source


def _program() -> tuple[str, ...]:
    if os.path.basename(sys.argv[0]) == "jail":
        return (os.path.abspath(sys.argv[0]),)
    return sys.executable, "-P", "-m", "jail"  # -P keeps the current directory off the path.


def _home(user: str) -> str:
    try:
        return (pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)).pw_dir
    except KeyError:
        raise ProfileError(f"a grant starts with ~, but there is no user {user!r} yet") from None


def _paths(profile: Profile, workspace: str, user: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What the service must be able to read on the host, and to write."""

    def locate(path: str) -> str:
        if path == "~" or path.startswith("~/"):
            path = _home(user) + path[1:]
        return os.path.normpath(os.path.join(workspace, os.path.expanduser(path)))

    programs = [path for path in profile.allow_exec or () if "/" in path]
    secrets = [credential.file for credential in profile.credentials if credential.file]
    readable = [workspace, *profile.sources, *map(locate, (*profile.read, *programs, *secrets))]
    readable += filter(os.path.exists, map(locate, profile.read_optional))
    # jail makes a missing grant such as outbox/, so it must be able to write the workspace.
    writable = [workspace if within(p, workspace) else p for p in map(locate, profile.write)]
    writable += filter(os.path.exists, map(locate, profile.write_optional))
    for mount in map(Mount.parse, profile.mounts):
        (writable if mount.writable else readable).append(locate(mount.source))
    if profile.workspace_mode in ("write", "stage"):  # Verify plants canaries in a staged one too.
        writable.append(workspace)
    behind_links = [os.path.realpath(p) for p in readable + writable if units.INSTANCE not in p]
    return (*readable, *behind_links), tuple(dict.fromkeys(writable))
