"""Yarn 2 and later. It reads each `.yarnrc.yml` above it, so the user's goes into `/`."""

import os
import re
from typing import Any

from jail.features.packages.plan import formats, logins, tools
from jail.features.packages.plan.carrier import AUTHORITY, SOURCE, Carrier, plain
from jail.features.packages.plan.formats import Table

_GATES = plain("npmAlwaysAuth npmMinimalAgeGate npmPreapprovedPackages")
_OF_A_SCOPE = _GATES | dict.fromkeys(("npmRegistryServer", "npmAuditRegistry"), SOURCE)
_OF_A_HOST = plain("enableNetwork") | dict.fromkeys(("httpsCaFilePath", "caFilePath"), AUTHORITY)
_KEYS: Table = {**_OF_A_SCOPE, **_OF_A_HOST, "networkSettings": {"*": _OF_A_HOST}}
_KEYS |= plain("""
enableScripts enableHardenedMode enableImmutableInstalls enableImmutableCache enableOfflineMode
enableStrictSsl enableTelemetry checksumBehavior approvedGitRepositories unsafeHttpWhitelist
defaultSemverRangePrefix httpRetry httpTimeout networkConcurrency nodeLinker
""")
_AS_VARIABLES = {
    re.sub("[A-Z]", lambda m: f"-{m[0].lower()}", key): kind
    for key, kind in _KEYS.items()
    if isinstance(kind, str)
}


def carry(carrier: Carrier) -> None:
    settings: Table = {}
    for path in dict.fromkeys(tools.yarn_files(carrier.draft)):
        found = _expanded(carrier, carrier.load(path, formats.parse_yaml))
        kept = _kept(carrier, found, settings, os.path.dirname(path))
        settings = formats.merged(settings, kept)
    carrier.write_linked("yarnrc.yml", formats.as_yaml(settings), "/.yarnrc.yml")

    registry = carrier.keep_variables("YARN_", _AS_VARIABLES).get("npm-registry-server")
    given = {
        "npmAuthToken": carrier.given.get("YARN_NPM_AUTH_TOKEN"),
        "npmAuthIdent": carrier.given.get("YARN_NPM_AUTH_IDENT"),
    }
    if login := _login(carrier, given, registry or settings.get("npmRegistryServer")):
        carrier.variables["YARN_NPM_AUTH_TOKEN"] = login["npmAuthToken"]


def _expanded(carrier: Carrier, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(carrier, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(carrier, item) for item in value]
    return carrier.expand(value)


def _kept(carrier: Carrier, found: Table, earlier: Table, base: str) -> Table:
    kept = carrier.keep(found, _KEYS, base)
    kept |= _login(carrier, found, (earlier | kept).get("npmRegistryServer"))
    for scope, entry in formats.table(found.get("npmScopes")).items():
        own = carrier.keep(entry, _OF_A_SCOPE)
        known = earlier.get("npmScopes", {}).get(scope, {}) | own
        login = _login(carrier, formats.table(entry), known.get("npmRegistryServer"))
        kept.setdefault("npmScopes", {})[scope] = own | login
    for key, entry in formats.table(found.get("npmRegistries")).items():
        url = carrier.source(key if "://" in key else f"https://{key.removeprefix('//')}")
        own = carrier.keep(entry, _GATES) | _login(carrier, formats.table(entry), url)
        kept.setdefault("npmRegistries", {})[url if "://" in key else url[len("https:") :]] = own
    return kept


def _login(carrier: Carrier, entry: Table, registry: object) -> Table:
    token, ident = entry.get("npmAuthToken"), entry.get("npmAuthIdent")
    if not (token or ident):
        return {}
    if not isinstance(registry, str):
        carrier.lose("an unnamed registry", "put its npmRegistryServer beside it")
        return {}
    if token or "${" in str(ident):
        header = logins.bearer(str(token or ident))
    else:
        header = logins.pair(str(ident))
    return {"npmAuthToken": carrier.login(registry, header)}
