"""Claude Code's settings: the `sandbox` block, and the permission rules that it merges into it."""

import os
import re
from collections.abc import Iterator
from typing import Any

from jail.policy import values
from jail.tools.importing import srt, srt_files
from jail.tools.importing.settings import Settings, Source, extend, flatten, listed, refuse_braces

_RULE = re.compile(r"(Read|Edit|Write|WebFetch)\((.+)\)")
_LISTS = {
    ("deny", "Read"): "filesystem.denyRead",
    ("deny", "Edit"): "filesystem.denyWrite",
    ("deny", "Write"): "filesystem.denyWrite",
    ("deny", "WebFetch"): "network.deniedDomains",
    ("allow", "Edit"): "filesystem.allowWrite",
    ("allow", "WebFetch"): "network.allowedDomains",
}
# Claude Code's sandbox keeps these read-only unasked.
_OWN_FILES = (".claude/settings.json", ".claude/settings.local.json", ".claude/skills")
_USER_FILE = "~/.claude/settings.json"
_ALWAYS = "a jail confines every command, or does not run it"
_ONE_FILE = "only this file is imported, not your other settings"
_IGNORED = {
    "autoAllowBashIfSandboxed": "jail does not ask before a command",
    "network.allowManagedDomainsOnly": _ONE_FILE,
    "filesystem.allowManagedReadPathsOnly": _ONE_FILE,
} | dict.fromkeys(
    ("allowUnsandboxedCommands", "enabledPlatforms", "excludedCommands", "failIfUnavailable"),
    _ALWAYS,
)


def recognises(document: dict[str, Any]) -> bool:
    return "sandbox" in document or "permissions" in document


def convert(document: dict[str, Any], path: str, notes: list[str]) -> Source:
    block, permissions = (_table(document, name) for name in ("sandbox", "permissions"))
    if misplaced := document.keys() & set(srt.TABLES):
        raise ValueError(f'in Claude Code\'s settings, "{min(misplaced)}" belongs in "sandbox"')
    settings = flatten(block, srt.TABLES)
    if settings.pop("enabled", False) is not True:
        notes.append(f"sandbox.enabled is not true here, but {_ALWAYS}")
    for key, why in _IGNORED.items():
        if settings.pop(key, None) is not None:
            notes.append(f"ignored {key}: {why}")
    is_user_file = os.path.realpath(path) == os.path.realpath(os.path.expanduser(_USER_FILE))
    for key in (f"filesystem.{name}" for name in srt_files.LISTS):
        paths = [re.sub("^//", "/", given) for given in listed(settings, key)]
        settings[key] = list(_anchored(paths, key, notes)) if is_user_file else paths
    unenforced = _add_rules(settings, permissions, is_user_file, notes)
    directories = listed(permissions, "additionalDirectories")
    extend(settings, "filesystem.allowWrite", ".", *(re.sub("^//", "/", d) for d in directories))
    extend(settings, "filesystem.denyWrite", *_OWN_FILES)
    others = sorted(document.keys() - {"sandbox", "permissions", "$schema"})
    used = {"allow", "ask", "deny", "additionalDirectories"}
    others += (f"permissions.{key}" for key in sorted(permissions.keys() - used))
    if others:
        notes.append(f"ignored what configures Claude Code itself: {', '.join(others)}")
    return Source("Claude Code", settings, unenforced)


def _table(document: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(table := document.get(name, {}), dict):
        raise ValueError(f"{name} must be an object")
    return table


def _anchored(paths: list[str], key: str, notes: list[str]) -> Iterator[str]:
    """In the user's own file, relative paths start at ~/.claude, which few people intend."""
    for path in paths:
        if path.startswith(("/", "~")):
            yield path
        elif key.startswith("filesystem.deny"):
            notes.append(f"{path} in {key} applies both in ~/.claude and in the workspace")
            yield from (path, os.path.normpath(f"~/.claude/{path}"))
        else:
            notes.append(f"ignored {path} in {key}: in your own settings it means ~/.claude/{path}")


def _add_rules(
    settings: Settings, permissions: dict[str, Any], is_user_file: bool, notes: list[str]
) -> tuple[str, ...]:
    """Returns the restrictions that are about Claude Code's tools or about command lines."""
    left: dict[str, list[str]] = {"allow": [], "ask": [], "deny": []}
    for verdict, others in left.items():
        for rule in listed(permissions, verdict, values.text):
            match = _RULE.fullmatch(rule)
            key = _LISTS.get((verdict, match[1])) if match else None
            if match and key and match[1] != "WebFetch":
                extend(settings, key, *_rule_paths(match[2], verdict == "deny", is_user_file))
            elif match and key and match[2].startswith("domain:"):
                extend(settings, key, match[2].removeprefix("domain:"))
            else:
                others.append(rule)
    if allowed := left.pop("allow"):
        notes.append(f"ignored {len(allowed)} in permissions.allow, which only spare a question")
    return tuple(f"permissions.{name}: {', '.join(rules)}" for name, rules in left.items() if rules)


def _rule_paths(given: str, denies: bool, is_user_file: bool) -> list[str]:
    """A rule is as in .gitignore, where one slash anchors it and two mean the root."""
    if denies:
        refuse_braces(given, "permissions.deny")
    if given.startswith("//"):
        return [given[1:]]
    if given.startswith("/"):
        return [f"~/.claude{given}" if is_user_file else f".{given}"]
    name = given.removesuffix("/**").rstrip("/")
    if denies and "/" not in name and name not in ("~", ".", "..") and "**" not in name:
        return [f"**/{given}"]
    return [given]
