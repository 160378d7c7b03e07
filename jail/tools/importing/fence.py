"""fence's settings, which add inheritance and rules about commands to sandbox-runtime's."""

import os
import shlex
from collections.abc import Iterator
from typing import Any

from jail.plan.rules import within
from jail.policy import values
from jail.tools.importing import srt, srt_globs
from jail.tools.importing.settings import (
    Settings,
    Source,
    extend,
    flatten,
    listed,
    read,
    refuse_braces,
)

_TABLES = (*srt.TABLES, "command", "ssh", "devices")
_MOST_FILES = 10
_IGNORED = {
    "filesystem.allowGitConfig": "jail passes in the git settings that shape a commit",
    "devices.allow": "a device can control the host, so add it to files.devices by hand",
    "network.defaultAction": "unlisted hosts are refused unless you pass --ask",
    "network.upstreamProxy": "jail uses the proxy that your https_proxy and http_proxy name",
} | dict.fromkeys(
    """
    command.acceptSharedBinaryCannotRuntimeDeny command.allow command.runtimeExecPolicy
    devices.mode filesystem.wslInterop forceNewSession macos network.httpProxyPort
    network.socksProxyPort
    """.split(),  # noqa: SIM905
    "jail has no such setting",
)
_OWN_TABLES = ("extends", "command", "ssh", "devices", "macos", "forceNewSession")
_OWN_KEYS = """
defaultDenyRead strictDenyRead allowExecute wslInterop allowLocalOutbound allowLocalOutboundPorts
upstreamProxy defaultAction
"""
# The templates are compiled into fence. These stand in for the file denials of its `code` ones.
_CODE_TEMPLATES = ("code", "code-strict", "code-relaxed")
_CODE_PROTECTS = ("**/.env", "**/.env.*", *(f"**/*.{end}" for end in ("key", "p12", "pem", "pfx")))
_CODE_HIDES = """
~/.aws ~/.cargo/credentials ~/.cargo/credentials.toml ~/.config/gcloud ~/.docker ~/.git-credentials
~/.gnupg ~/.kube ~/.netrc ~/.pypirc ~/.ssh
"""


def recognises(document: dict[str, Any], path: str) -> bool:
    named = os.path.basename(path) in ("fence.json", "fence.jsonc", ".fence.json")
    inner = {key for table in document.values() if isinstance(table, dict) for key in table}
    has_own = document.keys() & set(_OWN_TABLES) or inner.intersection(_OWN_KEYS.split())
    return named or bool(has_own) or "fence.schema" in str(document.get("$schema"))


def convert(document: dict[str, Any], path: str, workspace: str, notes: list[str]) -> Source:
    unenforced: list[str] = []
    settings = _inherited(document, path, unenforced, _MOST_FILES)
    for key, why in _IGNORED.items():
        if settings.pop(key, None) is not None:
            notes.append(f"ignored {key}: {why}")
    for key in ("filesystem.denyRead", "filesystem.denyWrite"):
        for glob in listed(settings, key):
            refuse_braces(glob, key)
    _convert_programs(settings, notes)
    hidden = _hides_workspace(settings, workspace, notes)
    _convert_loopback(settings, notes)
    unenforced += _command_rules(settings)
    return Source("fence", settings, tuple(unenforced), denials_win=True, hides_workspace=hidden)


def _inherited(document: dict[str, Any], path: str, unenforced: list[str], left: int) -> Settings:
    """Lists add up, and the child's other values replace its parent's."""
    settings = flatten(document, _TABLES)
    if not (parent := values.text(settings.pop("extends", ""))):
        return settings
    if left == 0:
        raise ValueError(f"extends goes in a circle, or through more than {_MOST_FILES} files")
    if file := _parent_file(parent, path):
        try:
            inherited = read(file)
        except ValueError as error:
            raise ValueError(f"in {file}, which it extends: {error}") from None
        merged = _inherited(inherited, file, unenforced, left - 1)
    elif parent == "@base":
        return settings  # The user has no settings of their own.
    else:
        merged = _template(parent, path, unenforced)
    for key, value in settings.items():
        if isinstance(old := merged.get(key), list) and isinstance(value, list):
            merged[key] = old + value
        else:
            merged[key] = value
    return merged


def _parent_file(parent: str, path: str) -> str | None:
    if parent == "@base":
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        files = [f"{config}/fence/fence.jsonc", f"{config}/fence/fence.json"]
        files.append(os.path.expanduser("~/.fence.json"))
        return next(filter(os.path.exists, files), None)
    if "/" in parent or parent.startswith("."):
        return os.path.join(os.path.dirname(path), os.path.expanduser(parent))
    return None


def _template(name: str, path: str, unenforced: list[str]) -> Settings:
    advice = f"import what `fence config show --settings {shlex.quote(path)}` prints"
    if name not in _CODE_TEMPLATES:
        raise ValueError(f"the template {values.shown(name)} is inside fence; {advice}")
    unenforced.append(
        f"the hosts, commands and grants of the template {name}, which is inside fence; "
        f"to have its hosts and grants, {advice}"
    )
    return {
        "filesystem.allowWrite": ["."],
        "filesystem.denyWrite": list(_CODE_PROTECTS),
        "filesystem.denyRead": _CODE_HIDES.split(),
        "filesystem.defaultDenyRead": name == "code-strict",
    }


def _convert_programs(settings: Settings, notes: list[str]) -> None:
    if programs := listed(settings, "filesystem.allowExecute"):
        notes.append("filesystem.allowExecute became files.read, which can also list a directory")
        extend(settings, "filesystem.allowRead", *programs)
    settings.pop("filesystem.allowExecute", None)


def _hides_workspace(settings: Settings, workspace: str, notes: list[str]) -> bool:
    flags = [settings.pop(f"filesystem.{kind}DenyRead", False) for kind in ("default", "strict")]
    if not any(flags):
        return False
    notes.append("despite defaultDenyRead, a jail reads the system directories and toolchains")
    grants = listed(settings, "filesystem.allowRead") + listed(settings, "filesystem.allowWrite")
    places = (os.path.join(workspace, os.path.expanduser(srt_globs.trimmed(g))) for g in grants)
    return not any(within(os.path.realpath(workspace), os.path.realpath(p)) for p in places)


def _convert_loopback(settings: Settings, notes: list[str]) -> None:
    allowed = settings.pop("network.allowLocalOutbound", settings.get("network.allowLocalBinding"))
    ports = listed(settings, "network.allowLocalOutboundPorts", values.port)
    settings.pop("network.allowLocalOutboundPorts", None)
    if allowed is True and ports:
        extend(settings, "network.allowedDomains", *(f"localhost:{port}" for port in ports))
        notes.append("network.allowLocalOutboundPorts became localhost:PORT in network.allow")
    elif ports:
        notes.append("ignored network.allowLocalOutboundPorts: allowLocalOutbound is not true")
    elif allowed is True:
        notes.append("the host's loopback is closed; add localhost:PORT to network.allow")


def _command_rules(settings: Settings) -> Iterator[str]:
    if denied := listed(settings, "command.deny", values.text):
        yield f"command.deny: {', '.join(denied)}"
    settings.pop("command.deny", None)
    if settings.pop("command.useDefaults", True) is not False:
        yield "fence's default list of denied commands, which need privileges that no jail has"
    ssh = {key: settings.pop(key) for key in list(settings) if key.startswith("ssh.")}
    if used := [key for key, value in ssh.items() if value]:
        yield f"{', '.join(used)}: ssh can reach the hosts of network.allow, and run anything there"
