"""pip. The jail has the user's files and the system's as one file of the system's."""

import configparser

from jail.features.packages.plan import formats, tools
from jail.features.packages.plan.carrier import (
    AUTHORITY,
    CONSTRAINTS,
    SOURCE,
    SOURCES,
    Carrier,
    plain,
)
from jail.features.packages.plan.formats import Table

_INDEXES = ("index-url", "pypi-url", "extra-index-url", "find-links")
_KEYS = plain("""
no-index require-hashes only-binary no-binary prefer-binary uploaded-prior-to no-deps pre
only-final all-releases require-virtualenv require-venv trusted-host timeout default-timeout retries
disable-pip-version-check no-input
""") | {"cert": AUTHORITY}
_KEYS |= dict.fromkeys(("index-url", "pypi-url"), SOURCE)
_KEYS |= dict.fromkeys(("extra-index-url", "find-links"), SOURCES)
_KEYS |= dict.fromkeys(("constraint", "build-constraint"), CONSTRAINTS)


def carry(carrier: Carrier) -> None:
    carrier.uses_netrc, sections = True, Table()
    for path in tools.pip_files(carrier.draft):
        for name, found in carrier.load(path, _parse).items():
            _check_login(carrier, found)
            sections = formats.merged(sections, {name: carrier.keep(found, _KEYS)})
    carrier.write_system_config("pip/pip.conf", _written(sections))

    variables = carrier.keep_variables("PIP_", _KEYS)
    _check_login(carrier, {n[4:].lower().replace("_", "-"): v for n, v in carrier.given.items()})
    for command in ("install", "download", "wheel"):
        used = sections.get("global", {}) | sections.get(command, {}) | variables
        has_several = used.get("extra-index-url") or used.get("find-links")
        if has_several and used.get("no-index", "").lower() not in ("1", "true", "yes", "on"):
            carrier.require_logins()
            carrier.require_hosts(url for key in _INDEXES for url in used.get(key, "").split())


def _parse(text: str) -> Table:
    parser = configparser.RawConfigParser()
    try:
        parser.read_string(text)
    except configparser.Error:
        raise ValueError("not INI") from None
    return {
        name: {key.replace("_", "-").removeprefix("--"): value for key, value in parser.items(name)}
        for name in parser.sections()
    }


def _written(sections: Table) -> str:
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {' '.join(text.split())}\n" for key, text in kept.items())
        for name, kept in sections.items()
        if kept
    )


def _check_login(carrier: Carrier, found: Table) -> None:
    if found.get("client-cert") or found.get("keyring-provider") in ("import", "subprocess"):
        carrier.lose("pip's index", "jail opens no keyring, and passes on no client's key")
