"""`jail run --dry-run`: the plan, in full."""

import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from jail.features.git.plan.planning import PlannedGit
from jail.features.homes import owner as home
from jail.features.network import storage as answers
from jail.features.network.plan import egress
from jail.features.network.request_rules import RequestRules
from jail.linux.landlock_rights import Right
from jail.plan import verdicts
from jail.plan.plan import Plan
from jail.policy import schema
from jail.policy.hosts import Destination, Pattern
from jail.protocol.spec import Allow, Step, StepKind
from jail.terminal import console

_NOT_JAIL_MOUNTS = (
    StepKind.DIRECTORY,
    StepKind.FILE,
    StepKind.LINK,
    StepKind.TRUST_BUNDLE,
    StepKind.JAVA_STORE,
    StepKind.OVERLAY,
)
_LETTERS: dict[Allow | Right, str] = {
    Allow.WRITE: "w",
    Allow.EXECUTE: "x",
    Allow.DEVICES: "d",
    Right.LIST: "l",
    Right.READ: "r",
    Right.WRITE: "w",
    Right.DEVICE: "d",
    Right.EXECUTE: "x",
    Right.CONNECT: "s",
}


def _letters(flags: Allow | Right) -> str:
    return "".join(_LETTERS[flag] for flag in flags)


def _mount(step: Step) -> str:
    return " ".join(filter(None, [step.kind, step.source, _letters(step.flags)]))


def _request_rules(plan: Plan) -> Iterator[tuple[str, str]]:
    """For each host that has some, those of `ask_before_push` included."""
    profile = plan.profile
    rules = RequestRules(profile, egress.of(plan).git_hosts)
    named = [each.hosts for each in profile.requests] + [each.hosts for each in profile.credentials]
    for host in (host for hosts in named for host in hosts):
        pattern = Pattern.parse(host)
        if table := rules.table_for(Destination(pattern.host, pattern.ports[-1])):
            listed = {"deny": table.deny, "ask": table.ask, "allow": table.allow}
            parts = [f"{word} {', '.join(each)}" for word, each in listed.items() if each]
            yield host, "; ".join([*parts, f"{table.unlisted} the rest"])


def _document(plan: Plan, command: Sequence[str]) -> dict[str, Any]:
    spec, keys = plan.spec, schema.to_document(plan.profile)
    verdict = verdicts.execution(plan, command[0])
    git = plan.facts.get(PlannedGit)
    word = "allowed" if verdict.allowed else "refused"
    # Plans get pasted into bug reports, so the caller's own values stay out.
    passed = {name for name, value in plan.env.items() if os.environ.get(name) == value}
    passed &= {*plan.profile.env_keep, *dict(plan.profile.env_set)}
    return {
        "command": list(command),
        "program": f"{verdict.target}: {word}: {verdict.rule}",
        "profile": list(plan.profile.sources),
        "directory": plan.start_directory,
        "home": home.name_of(plan),
        "bwrap": [*spec.bwrap, spec.holder],
        "files": {
            r.path: f"{' '.join(filter(None, [r.access, r.code]))}: {r.why}"
            for r in plan.rules.values()
        },
        "mounts": {
            step.target: _mount(step) for step in spec.steps if step.kind not in _NOT_JAIL_MOUNTS
        },
        "private_repositories": [
            f"{top}/.git"
            for top in git.work_trees
            if any(s.may_write(f"{top}/.git") for s in git.setups)
        ]
        if git
        else [],
        "held_directories": [path for given in git.setups for path in given.held] if git else [],
        "overlay_layers": list(spec.overlay.layers) if spec.overlay else [],
        "image_layers": list(spec.image.layers) if spec.image else [],
        "generated": [step.target for step in spec.steps if step.is_generated_file],
        "landlock": {rule.path: _letters(rule.rights) for rule in spec.landlock},
        "syscalls": {"filter": "seccomp allowlist"} | spec.syscalls._asdict(),
        "limits": {key[7:]: value for key, value in keys.items() if key.startswith("limits.")},
        "require": list(spec.require),
        "environment": {
            k: "(from your environment)" if k in passed else v for k, v in plan.env.items()
        },
        "network": {
            key[8:]: value
            for key, value in keys.items()
            if key.startswith("network.") and value and key != "network.requests"
        }
        or "the jail's own loopback only",
        "requests": dict(_request_rules(plan)),
        "remembered_hosts": [
            f"{destination} (downloads only)" if answer.downloads_only else str(destination)
            for destination, answer in sorted(answers.in_force(plan).items())
        ],
        "warnings": list(plan.warnings),
    }


def show(plan: Plan, command: Sequence[str], as_json: bool) -> None:
    document = _document(plan, command)
    if as_json:
        console.show_json(document)
        return
    for heading, value in document.items():
        if isinstance(value, dict):
            console.show(f"{heading}:")
            console.show_table(("", name, item) for name, item in value.items())
        elif value:
            console.show(f"{heading}: {shlex.join(value) if isinstance(value, list) else value}")
