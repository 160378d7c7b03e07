"""The variables that every command of a jail starts with."""

import os
import stat

from jail.plan import programs, system
from jail.plan.planner import JailDraft
from jail.plan.rules import decide

# Where installers put programs in a home. If the caller's is on PATH, the jail's comes before it.
_INSTALLED_INTO = ".local/bin bin go/bin .cargo/bin .bun/bin .deno/bin .dotnet/tools"


def search_path(draft: JailDraft, allowed: programs.Allowed) -> list[str]:
    """The caller's PATH, less what the jail cannot see or, under an allowlist, must not trust."""
    if not draft.any_program:
        system_first = [e for e in system.DEFAULT_PATH if stat.S_ISDIR(draft.host.resolve(e).mode)]
        return list(dict.fromkeys([*allowed.directories, *system_first]))
    holders = {os.path.dirname(path) for path in (*draft.settled, *draft.links)}
    installed_into = {f"{draft.host.home}/{name}": name for name in _INSTALLED_INTO.split()}
    entries = []
    for entry in (*(draft.host.variable("PATH") or "").split(":"), *system.DEFAULT_PATH):
        if not entry.startswith("/"):  # Such as node_modules/.bin, which means the same in a jail.
            entries += [entry] if entry and draft.profile.has_host_workspace else []
            continue
        found = draft.host.resolve(entry := os.path.normpath(entry))
        if name := installed_into.get(entry) or installed_into.get(found.path):
            entries.append(f"{system.HOME}/{name}")
        rule = decide(draft.settled, found.path)
        if found.is_dir and ((rule and rule.from_host) or found.path in holders):
            entries.append(entry)
    return list(dict.fromkeys(entries))


def granted(draft: JailDraft) -> dict[str, str]:
    """Those that the profile keeps or sets."""
    kept = {name: draft.host.variable(name) for name in draft.profile.env_keep}
    present = {name: value for name, value in kept.items() if value is not None}
    return present | dict(draft.profile.env_set)


def variables(draft: JailDraft) -> dict[str, str]:
    env = {
        "PATH": ":".join(draft.search_path),
        "HOME": system.HOME,
        "USER": draft.who.name,
        "LOGNAME": draft.who.name,
        "LANG": "C.UTF-8",
        "TMPDIR": "/tmp",
    }
    if draft.profile.has_root:  # A container engine sets none of them, and tasks can tell.
        env = {}
    given = draft.root_variables | granted(draft)
    env |= draft.variables | given
    for name, words in draft.options.items():  # jail's own words come first, as the last one wins.
        env[name] = " ".join([*words, given.get(name, "")]).rstrip()
    if env.get("JAVA_TOOL_OPTIONS") == "":  # A JVM would announce even that.
        del env["JAVA_TOOL_OPTIONS"]
    return env | {name: value for name, value in draft.fixed_variables.items() if value}
