"""Settings in sandbox-runtime's terms as a profile: the keys, the hosts and the credentials."""

import ipaddress
import os
from collections.abc import Iterator
from typing import Any

from jail import places
from jail.policy import hosts, schema, values
from jail.policy.profile import Profile
from jail.tools.importing import srt_files
from jail.tools.importing.settings import Source, listed

TOOL = "sandbox-runtime"
TABLES = ("network", "filesystem", "credentials")
_SOCKETS = "a Unix socket of the host needs a files.write entry of its own"
_IGNORED = {
    "network.allowLocalBinding": "a jail can always listen on its own loopback; "
    "network.publish offers a port to the host",
    "network.allowUnixSockets": _SOCKETS,
    "network.allowAllUnixSockets": _SOCKETS,
    "network.deniedDomainReasons": "a refusal names its rule",
    "network.parentProxy": "jail uses the proxy that your https_proxy and http_proxy name",
    "network.strictAllowlist": "unlisted hosts are refused unless you pass --ask",
    "network.tlsTerminate": "jail ends TLS only for the hosts of network.credentials",
    "filesystem.allowGitConfig": "to allow that, pass --write .git/config",
    "filesystem.disabled": "the file rules always apply",
} | dict.fromkeys(
    """
    $schema allowAppleEvents allowPty bwrapPath enableWeakerNestedSandbox
    enableWeakerNetworkIsolation git ignoreViolations javaAgentJarPath ripgrep seccomp socatPath
    windows network.allowMachLookup credentials.allowPlaintextInject credentials.awsPairs
    credentials.sigv4
    """.split(),  # noqa: SIM905
    "jail has no such setting",
)
_TO_USE_IT = "; to use it, add [[network.credentials]]"
_FILTERED = "jail cannot leave the decision on a request to another program"
_INEXPRESSIBLE = [
    f"network.{name}" for name in ("filterRequest", "httpProxyPort", "mitmProxy", "socksProxyPort")
]
_TRANSLATED = (
    "mandatoryDenySearchDepth",
    "network.allowedDomains",
    "network.deniedDomains",
    "network.deniedResolvedAddresses",
    "credentials.files",
    "credentials.envVars",
    *(f"filesystem.{name}" for name in srt_files.LISTS),
)
# The proxy refuses every address in these unless it is itself listed, as sandbox-runtime would.
_NEVER_RESOLVED = (
    *("10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "169.254.0.0/16", "172.16.0.0/12"),
    *("192.168.0.0/16", "224.0.0.0/4", "::1/128", "fc00::/7", "fe80::/10", "ff00::/8"),
)


def to_document(source: Source, workspace: str, notes: list[str]) -> dict[str, Any]:
    """Dotted profile keys. Raises ValueError rather than leave a restriction out."""
    settings = source.settings
    notes += _untranslated(settings)
    lists = {name: listed(settings, f"filesystem.{name}") for name in srt_files.LISTS}
    if "mandatoryDenySearchDepth" in settings:
        lists["denyWrite"] += tuple(f"**/{name}" for name in srt_files.ALWAYS_PROTECTED)
    sealed = {"credentials.files": _credential_files(settings, notes)}
    if source.denials_win:
        sealed["filesystem.denyRead"], lists["denyRead"] = list(lists["denyRead"]), ()
    if source.hides_workspace:
        lists["denyRead"] += (".",)
    files = srt_files.translate(lists, sealed, workspace, notes)
    notes += _credential_variables(settings)
    network = _network(source, notes)
    notes += (
        f"default reads are narrower than {source.tool}'s: a jail sees the workspace, the system "
        "and your toolchains, not the whole disk; add what else you need to files.read",
        "a jail also starts with a clean environment and has limits; see env.keep and [limits]",
    )
    document = {"description": f"Imported from {source.tool} settings"} | files | _base() | network
    return {key: value for key, value in document.items() if value != []}


def _base() -> dict[str, Any]:
    """Copied, since `extends = "dev"` would also bring the grants of a user's own dev profile."""
    dev = schema.to_document(Profile.load(os.path.join(places.shipped_profiles(), "dev.toml")))
    taken = ("files.toolchains", "exec.allow", "limits.")
    return {key: value for key, value in dev.items() if key.startswith(taken)}


def _untranslated(settings: dict[str, Any]) -> Iterator[str]:
    for key in settings:
        if key in _INEXPRESSIBLE:
            raise ValueError(f"cannot express {key}: {_FILTERED}")
        if key in _IGNORED:
            yield f"ignored {key}: {_IGNORED[key]}"
        elif key not in _TRANSLATED:
            near = values.nearest(key, [*_TRANSLATED, *TABLES, *_IGNORED])
            if _restricts(key, settings[key]):
                problem = f"unknown key {values.shown(key)} looks like a restriction"
                raise ValueError(f"{problem}; did you mean {near!r}?")
            yield f"ignored {key[:80]}: unknown key; did you mean {near!r}?"


def _restricts(key: str, value: object) -> bool:
    """Misspelt, misplaced or newer than this code, a denial must not be dropped."""
    words = " ".join([key, *(value if isinstance(value, dict) else ())]).lower()
    return any(word in words for word in ("deny", "denied", "block"))


def _network(source: Source, notes: list[str]) -> dict[str, list[str]]:
    settings = source.settings
    allow = listed(settings, "network.allowedDomains", _allowed)
    if any(hosts.Pattern.parse(entry).host == "*" for entry in allow):
        if source.tool == TOOL:
            raise ValueError("sandbox-runtime accepts * only in deniedDomains")
        notes.append("* in network.allowedDomains allows every public host")
    deny = list(listed(settings, "network.deniedDomains", values.host))
    key = "network.deniedResolvedAddresses"
    for net in listed(settings, key, lambda given: ipaddress.ip_network(values.text(given), False)):
        known = map(ipaddress.ip_network, _NEVER_RESOLVED)
        if any(net[0] in wider and net[-1] in wider for wider in known):
            notes.append(f"ignored {net} in {key}: jail already refuses names that resolve there")
        elif net.num_addresses == 1:
            deny.append(values.host(str(net[0])))
        else:
            raise ValueError(f"cannot express {net} in {key}: network.deny takes no ranges")
    return {"network.allow": list(dict.fromkeys(allow)), "network.deny": list(dict.fromkeys(deny))}


def _allowed(given: object) -> str:
    """There, no port means any port. Here it means 80 and 443."""
    pattern = hosts.Pattern.parse(values.text(given))
    return str(pattern._replace(port=pattern.port or hosts.ANY_PORT))


def _credentials(settings: dict[str, Any], key: str, field: str) -> tuple[tuple[str, str], ...]:
    def entry(given: object) -> tuple[str, str]:
        if not isinstance(given, dict) or not given.keys() >= {field, "mode"}:
            raise ValueError(f'each entry is an object with "{field}" and "mode"')
        return values.path(given[field]), values.one_of("deny", "mask")(given["mode"])

    return listed(settings, key, entry)


def _credential_files(settings: dict[str, Any], notes: list[str]) -> list[str]:
    found = _credentials(settings, "credentials.files", "path")
    masked = (path for path, mode in found if mode == "mask")
    notes += (f"{path} is hidden, not masked{_TO_USE_IT}" for path in masked)
    return [path for path, _ in found]


def _credential_variables(settings: dict[str, Any]) -> Iterator[str]:
    for name, mode in _credentials(settings, "credentials.envVars", "name"):
        hint = _TO_USE_IT if mode == "mask" else ""
        yield f"ignored {name} in credentials.envVars: the profile does not pass it at all{hint}"
