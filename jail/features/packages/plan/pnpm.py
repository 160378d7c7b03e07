"""The files that only pnpm reads: `rc` up to version 10, and then `auth.ini` and `config.yaml`."""

import json
import re
from typing import Any

from jail.features.packages.plan import formats, logins, npmrc, tools
from jail.features.packages.plan.carrier import SOURCE, Carrier, plain
from jail.features.packages.plan.formats import Table
from jail.plan.system import HOME

_IN_THE_JAIL = f"{HOME}/.config/pnpm"
_KEYS = {re.sub("-(.)", lambda m: m[1].upper(), key): kind for key, kind in npmrc.KEYS.items()}
_KEYS_OF_A_REGISTRY = plain("scopes prefix serverType supportsTimeField")


def carry(carrier: Carrier, reader: npmrc.Reader, npm: Table) -> None:
    home = tools.pnpm_home(carrier.draft)
    carrier.write(f"{_IN_THE_JAIL}/rc", formats.as_npmrc(reader.load(f"{home}/rc")))

    found = carrier.load(f"{home}/config.yaml", lambda text: formats.parse_yaml(text, typed=True))
    carrier.write(f"{_IN_THE_JAIL}/config.yaml", formats.as_yaml(_kept(carrier, found)))

    given = {name.lower(): value for name, value in carrier.given.items()}
    if chosen := given.get("pnpm_config_npmrc_auth_file") or found.get("npmrcAuthFile"):
        npm = reader.load(carrier.draft.locate(carrier.expand(str(chosen))))
    registries = formats.as_npmrc(npm | reader.load(f"{home}/auth.ini"))
    if carrier.write(path := f"{tools.COPIES}/pnpm-npmrc", registries):
        carrier.variables["pnpm_config_npmrc_auth_file"] = path

    reader.take_variables("PNPM_CONFIG_")
    if text := given.get("pnpm_config__auth"):
        carrier.variables["pnpm_config__auth"] = json.dumps(_logins(carrier, json.loads(text)))


def _kept(carrier: Carrier, found: Table) -> Table:
    found = {key: carrier.expand(v) if isinstance(v, str) else v for key, v in found.items()}
    kept = carrier.keep(found, _KEYS | {"namedRegistries": {"*": SOURCE}})
    for key, value in formats.table(found.get("registries")).items():
        registries = kept.setdefault("registries", {})
        if isinstance(value, str):
            registries[key] = carrier.source(carrier.expand(value))
        else:
            url = carrier.source(carrier.expand(key))
            registries[url] = carrier.keep(value, _KEYS_OF_A_REGISTRY)
    if found.get("_auth"):
        kept["_auth"] = _logins(carrier, found["_auth"])
    return kept


def _logins(carrier: Carrier, by_url: Any) -> Table:
    """An entry also sends its scope to that registry, so each one stays."""
    kept: Table = {}
    for url, scopes in formats.table(by_url).items():
        url = carrier.source(url)
        for scope, fields in formats.table(scopes).items():
            token = carrier.expand(str(formats.table(fields).get("authToken", "")))
            placeholder = carrier.login(url, logins.bearer(token) if token else logins.raw(""))
            kept.setdefault(url, {})[scope] = {"authToken": placeholder}
    return kept
