"""cargo. It reads each `.cargo/config.toml` above it, so the user's goes into `/`."""

import os
import re

from jail.features.packages.plan import formats, logins, tools
from jail.features.packages.plan.carrier import AUTHORITY, SOURCE, Carrier, plain
from jail.features.packages.plan.errors import NotCarried
from jail.features.packages.plan.formats import Table

_PLACES = dict.fromkeys(("registry", "local-registry", "directory", "git"), SOURCE)
_SIMPLE: dict[str, dict[str, str]] = {
    "registry": plain("default global-min-publish-age min-publish-age"),
    "net": plain("offline retry git-fetch-with-cli"),
    "http": plain("timeout low-speed-limit multiplexing ssl-version") | {"cainfo": AUTHORITY},
    "resolver": plain("incompatible-rust-versions incompatible-publish-age"),
}
_REGISTRY = {"index": SOURCE} | plain("protocol min-publish-age")
_KEYS = {
    **_SIMPLE,
    "registries": {"*": _REGISTRY},
    "source": {"*": _PLACES | plain("replace-with branch tag rev")},
}


def carry(carrier: Carrier) -> None:
    draft, settings = carrier.draft, Table()
    tokens: dict[str, tuple[str, str]] = {}  # By the registry's name, each with its origin.
    for path in (*tools.cargo_files(draft), *tools.cargo_files(draft, "credentials")):
        found = carrier.load(path, formats.parse_toml)
        if found.get("include"):
            raise NotCarried(f"{path} includes other files; put their settings into it")
        kept = carrier.keep(found, _KEYS, os.path.dirname(os.path.dirname(path)))
        settings = formats.merged(settings, kept)
        for name, entry in formats.table(found.get("registries")).items():
            if token := formats.table(entry).get("token"):
                tokens[_spelled(name)] = str(token), path
            elif entry.get("credential-provider", "cargo:token") != "cargo:token":
                carrier.lose(name, "jail runs no credential provider")

    for table, schema in _SIMPLE.items():
        carrier.keep_variables(f"CARGO_{table.upper()}_", schema)
    registries = formats.table(settings.get("registries"))
    indexes = {_spelled(name): formats.table(e).get("index") for name, e in registries.items()}
    for variable, value in carrier.given.items():
        if parts := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_(INDEX|TOKEN|PROTOCOL)", variable):
            if parts[2] == "TOKEN":
                tokens[parts[1]] = value, carrier.origin
            elif index := carrier.keep_variables(variable[: parts.start(2)], _REGISTRY).get(
                "index"
            ):
                indexes[parts[1]] = index

    _take_logins(carrier, tokens, indexes, settings)
    settings = {key: value for key, value in settings.items() if value}
    carrier.write_linked("cargo.toml", formats.as_toml(settings), "/.cargo/config.toml")


def _take_logins(
    carrier: Carrier, tokens: dict[str, tuple[str, str]], indexes: Table, settings: Table
) -> None:
    in_files = {_spelled(name): entry for name, entry in settings.get("registries", {}).items()}
    for name, (token, origin) in tokens.items():
        carrier.origin = origin
        if not indexes.get(name):
            carrier.lose(name, "a project cannot choose its host; name it in your config.toml")
            continue
        placeholder = carrier.login(str(indexes[name]), logins.raw(token))
        if name in in_files:
            in_files[name]["token"] = placeholder
        else:
            carrier.variables[f"CARGO_REGISTRIES_{name}_TOKEN"] = placeholder
        # Without this, cargo sends no token to a registry that wants one for downloads.
        provider = {"global-credential-providers": ["cargo:token"]}
        settings["registry"] = formats.table(settings.get("registry")) | provider


def _spelled(name: str) -> str:
    """As in a variable's name."""
    return name.upper().replace("-", "_")
