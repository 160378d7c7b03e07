"""What remains when every wall holds: the worst that a command could do, and what it could read."""

import collections
import os
import re
import shlex
from collections.abc import Iterator

from jail.features.homes import owner as home
from jail.features.network import storage as answers
from jail.features.network.plan import egress
from jail.plan import verdicts
from jail.plan.host import Host
from jail.plan.plan import Plan
from jail.plan.rules import Access, Rank, enclosing, within
from jail.policy import schema

_CREDENTIAL = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----\s+[A-Za-z0-9+/]|\bAKIA[0-9A-Z]{16}\b|\bgh[opsu]_\w{36}"
    rb"|\bgithub_pat_\w{40}|\bglpat-[\w-]{20}|\bxox[abp]-[\w-]{20}|\bsk-[\w-]{32}|\bAIza[\w-]{35}"
    rb"|_authToken\s*=\s*[\w-]{8}|aws_secret_access_key\s*=\s*\w"
)
_TELLING_NAME = re.compile(
    r"id_(rsa|ecdsa|ed25519)|\.env\.(?!example|sample|template).+|\.env|\.netrc|\.pgpass"
    r"|\.git-credentials|credentials(\.json)?|.*\.(p12|pfx|keytab)"
)
_SKIPPED = {".git", ".venv", "venv", "node_modules", "__pycache__", "target", ".tox"}
_MOST_ENTRIES, _MOST_NAMED = 3000, 10


def _files(top: str) -> Iterator[str]:
    pending, budget = collections.deque([top]), _MOST_ENTRIES
    while pending and budget > 0:
        directory = pending.popleft()
        for name in Host().names(directory, budget):
            path, budget = f"{directory}/{name}", budget - 1
            if os.path.islink(path) or name in _SKIPPED:
                continue
            if os.path.isdir(path):
                pending.append(path)
            else:
                yield path


def credentials(plan: Plan) -> list[str]:
    """Warnings that name the file and never the secret."""
    if not plan.profile.has_host_workspace:
        return []
    found = [
        path
        for path in _files(plan.workspace)
        if (head := Host().read(path, 1 << 15))
        and (_TELLING_NAME.fullmatch(os.path.basename(path)) or _CREDENTIAL.search(head))
    ]
    visible = [path for path in found if verdicts.file_access(plan, "read", path).allowed]
    names = [os.path.relpath(path, plan.workspace) for path in visible[:_MOST_NAMED]]
    more = [f"{len(visible) - _MOST_NAMED} more files look like credentials"]
    return [
        f"{name} looks like a credential, and commands can read it; move it or pass --hide {name}"
        for name in map(shlex.quote, names)
    ] + (more if len(visible) > _MOST_NAMED else [])


def worst_case(plan: Plan, enforced: dict[str, str], published: tuple[int | str, ...]) -> list[str]:
    """`published` is given apart, since verify's own jails publish nothing."""
    profile, keys = plan.profile, schema.to_document(plan.profile)

    def granted(*accesses: Access) -> list[str]:
        """The outermost host paths. A worktree's repository is written without being asked for."""
        found = {
            rule.path: rule
            for rule in plan.rules.values()
            if rule.access in accesses
            and (rule.rank >= Rank.WORKSPACE or rule.access == Access.WRITE)
        }
        return [r.origin for r in found.values() if r.origin and not enclosing(found, r.path)]

    readable = [f"the image {profile.image}" if plan.other_root else "the system directories"]
    if profile.toolchains and not plan.other_root:
        readable.append("your toolchains")
    lines = [f"It can read {', '.join([*granted(Access.READ, Access.WRITE), *readable])}."]
    if variables := dict.fromkeys([*profile.env_keep, *dict(profile.env_set)]):
        lines.append(f"It can read the variables {', '.join(variables)}.")
    staged = profile.workspace_mode == "stage"
    if staged:
        lines.append("Its changes to the workspace wait in a stage until you apply them.")
    writable = granted(Access.WRITE, Access.DEVICE)
    if trees := ", ".join(p for p in writable if not (staged and within(p, plan.workspace))):
        lines.append(f"It can change or destroy {trees}, and so what you later run from there.")
    elif not profile.has_lasting_home:
        lines.append("It can change nothing on the host.")
    if profile.has_lasting_home:
        lines.append(
            f"It can read and change the home {home.name_of(plan)}, and so what earlier jails "
            "left there and what later ones run from there."
        )
    allowed = profile.allow_exec
    programs = "any program" if allowed is None else f"only: {' '.join(allowed)}"
    lines.append(f"It can run {programs}.")
    ways = [*profile.reachable, *(f"your loopback port {port}" for port in profile.ports)]
    ways += (f"whoever connects to your loopback port {port}" for port in published)
    if profile.ask:
        ways.append("any host that a person approves")
        ways += (f"{destination} (a stored answer)" for destination in answers.in_force(plan))
    if ways:
        lines.append(f"It can send all that it reads to {', '.join(ways)}.")
    else:
        lines.append(
            "It can connect nowhere; what it reads can leave only in its output and its files."
        )
    lines += (
        f"At {', '.join(table.hosts)} it can request only: {', '.join(table.allow) or 'nothing'}"
        + (f"; and after a yes: {', '.join(table.ask)}." if table.ask else ".")
        for table in profile.requests
    )
    lines += (
        f"It can use, but not see, {c.env} at {', '.join(c.hosts)}." for c in profile.credentials
    )
    registries = dict.fromkeys(f"{each.host}:{each.port}" for each in egress.of(plan).logins)
    lines += (f"It can download with, but not see, your login for {each}." for each in registries)
    if profile.ssh_agent:
        lines.append("It can log in to allowed servers with, but not see, your ssh agent's keys.")
    if "unix_sockets" not in enforced:
        lines.append("On this kernel it can connect to any host socket inside a granted directory.")
    limits = (
        f"{name} {keys[f'limits.{name}']}" for name in ("timeout", "memory", "cpus", "processes")
    )
    lines.append(f"It can use up to: {', '.join(limits)}.")
    return lines
