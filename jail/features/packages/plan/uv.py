"""uv. The jail has the user's file and the system's as one file of the system's."""

import os
import re

from jail.features.packages.plan import formats, logins, tools
from jail.features.packages.plan.carrier import CONSTRAINTS, SOURCE, SOURCES, Carrier, plain
from jail.features.packages.plan.formats import Table

_SHARED = plain("""
no-index index-strategy exclude-newer exclude-newer-package prerelease resolution no-build
no-build-package no-binary no-binary-package only-binary require-hashes verify-hashes no-sources
offline native-tls system-certs python-downloads required-version add-bounds allow-insecure-host
""") | dict.fromkeys(("index-url", "python-install-mirror", "pypy-install-mirror"), SOURCE)
_INDEX = {"url": SOURCE} | plain("name default explicit format exclude-newer ignore-error-codes")
_FILE: Table = _SHARED | {"extra-index-url": SOURCE, "find-links": SOURCE}
_FILE |= {"index": _INDEX} | plain("constraint-dependencies build-constraint-dependencies")
_VARIABLES = _SHARED | plain("locked frozen insecure-host http-timeout http-retries")
_VARIABLES |= {
    "extra-index-url": SOURCES,
    "constraint": CONSTRAINTS,
    "build-constraint": CONSTRAINTS,
}


def carry(carrier: Carrier) -> None:
    carrier.uses_netrc, settings, keyring = True, Table(), None
    for path in tools.uv_files(carrier.draft):
        found = carrier.load(path, formats.parse_toml)
        keyring = found.get("keyring-provider", keyring)
        kept = carrier.keep(found, _FILE | {"pip": _FILE}, os.path.dirname(path))
        settings = formats.merged(settings, kept, strong_first=True)
    if "index" in settings:
        settings["index"] = _distinct(settings["index"])
    carrier.write_system_config("uv/uv.toml", formats.as_toml(settings))
    _take_stored_logins(carrier)

    carrier.keep_variables("UV_", _VARIABLES)
    indexes = {index.get("name"): index.get("url") for index in settings.get("index", ())}
    indexes |= _carry_index_variables(carrier)
    # If a registry hides its packages from strangers, uv takes them from the next.
    carrier.require_logins()
    _take_named_logins(carrier, {re.sub(r"\W", "_", str(n)).upper(): u for n, u in indexes.items()})
    if carrier.given.get("UV_KEYRING_PROVIDER", keyring) == "subprocess":
        carrier.lost.append("uv gets no login from your keyring; store it with `uv auth login`")


def _distinct(indexes: object) -> list[Table]:
    """In one file no two may have the same name, or both be the default. The first counts."""
    kept: list[Table] = []
    for index in map(formats.table, formats.listed(indexes)):
        marks = [key for key in ("name", "default") if index.get(key)]
        if not any(other.get(key) == index[key] for other in kept for key in marks):
            kept.append(index)
    return kept


def _carry_index_variables(carrier: Carrier) -> Table:
    """Returns the URL of each index that they name."""
    named = {}
    for variable, comma in (("UV_INDEX", None), ("UV_DEFAULT_INDEX", None), ("UV_FIND_LINKS", ",")):
        words = []
        for word in filter(None, carrier.given.get(variable, "").split(comma)):
            label = found[0] if (found := re.match(r"[\w.-]+=", word)) else ""
            named[label[:-1]] = url = carrier.source(word.removeprefix(label))
            words.append(label + url)
        if words:
            carrier.variables[variable] = (comma or " ").join(words)
    return named


def _take_named_logins(carrier: Carrier, urls: Table) -> None:
    for variable, password in carrier.given.items():
        if found := re.fullmatch(r"UV_INDEX_(\w+)_PASSWORD", variable):
            user = carrier.given.get(f"UV_INDEX_{found[1]}_USERNAME", "")
            if url := urls.get(found[1]):
                carrier.login(url, logins.basic(user, password))
            else:
                carrier.lose(found[1], "a project cannot choose its host; name it in your uv.toml")


def _take_stored_logins(carrier: Carrier) -> None:
    """Those of `uv auth login`."""
    stored = carrier.load(tools.uv_logins(carrier.draft), formats.parse_toml)
    for entry in map(formats.table, formats.listed(stored.get("credential"))):
        user, password, token = (str(entry.get(k, "")) for k in ("username", "password", "token"))
        if str(entry.get("service")).startswith("https:"):
            header = logins.bearer(token) if token else logins.basic(user, password)
            carrier.login(entry["service"], header)
