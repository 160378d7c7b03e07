"""npm, pnpm and Yarn 1, which share `.npmrc`."""

import os

from jail.features.packages.plan import formats, logins, npmrc, pnpm, tools, workspace
from jail.features.packages.plan.carrier import AUTHORITY, SOURCE, Carrier, plain
from jail.features.packages.plan.formats import Table
from jail.plan.rules import decide, within
from jail.plan.system import HOME

_YARN = plain("""
ignore-scripts ignore-optional strict-ssl network-timeout save-prefix
--ignore-scripts --install.ignore-scripts --add.ignore-scripts --upgrade.ignore-scripts
--frozen-lockfile --install.frozen-lockfile --pure-lockfile --install.pure-lockfile
--offline --install.offline --prefer-offline --install.prefer-offline --add.exact
""") | {"cafile": AUTHORITY}
_YARN |= dict.fromkeys(("registry", "--registry", "--install.registry", "--add.registry"), SOURCE)
_COREPACK = plain("enable-network enable-strict integrity-keys") | {"npm-registry": SOURCE}


def carry(carrier: Carrier) -> None:
    reader = npmrc.Reader(carrier)
    user_file, system_file = _files(carrier)
    system = reader.load(system_file)
    # The system's file is in the jail as it is, unless it has a login.
    is_in_place = within(system_file, "/usr") and not reader.has_logins
    user = reader.load(user_file)
    settings = system | user if user or not is_in_place else {}
    if carrier.write(path := f"{tools.COPIES}/npmrc", formats.as_npmrc(settings)):
        carrier.variables["npm_config_globalconfig"] = path
    pnpm.carry(carrier, reader, settings)
    _carry_yarn(carrier, reader, settings)
    reader.take_variables("NPM_CONFIG_")
    _carry_corepack(carrier)
    workspace.take_logins(carrier, reader)


def _files(carrier: Carrier) -> tuple[str, str]:
    """The user's file and the system's, found as npm finds them."""
    draft = carrier.draft
    chosen = {name.lower().removeprefix("npm_config_"): v for name, v in carrier.given.items()}
    user = draft.locate(chosen.get("userconfig", "~/.npmrc"))
    npm = tools.installation(draft, "npm")
    for path in [user, f"{npm}/npmrc"] if npm else [user]:  # Debian's npm has the second.
        chosen = carrier.load(path, formats.parse_npmrc) | chosen
    prefix = chosen.get("prefix") or tools.installation(draft, "node") or ""
    system = carrier.expand(str(chosen.get("globalconfig") or f"{prefix}/etc/npmrc"))
    return os.path.normpath(user), os.path.normpath(draft.locate(system))


def _carry_yarn(carrier: Carrier, reader: npmrc.Reader, npm: Table) -> None:
    """Yarn 1 ignores npm's `globalconfig`, but reads each `.yarnrc` above it, except in `/`."""
    draft, settings = carrier.draft, Table()
    for path in dict.fromkeys(tools.yarn_1_files(draft)):
        found = carrier.load(path, formats.parse_yarnrc)
        scopes = dict.fromkeys(filter(npmrc.is_scope, found), SOURCE)
        settings |= carrier.keep(found, _YARN | scopes, os.path.dirname(path))
    reader.note_registries(settings)
    settings |= {key: url for key, url in npm.items() if key == "registry" or npmrc.is_scope(key)}
    settings = {key: npm[key] for key in ("ignore-scripts", "strict-ssl") if key in npm} | settings
    carrier.keep_variables("YARN_", {"registry": SOURCE} | plain("ignore-scripts"))
    inside = draft.profile.mount_at or draft.workspace
    top = "/" + inside.split("/")[1]
    places = {"/home", "/tmp", top}
    rule = decide({rule.path: rule for rule in draft.rules_in_place}, top)
    if top == inside or (rule and rule.from_host):  # jail can put nothing above the workspace.
        places = {HOME}
    carrier.write_linked("yarnrc", formats.as_yarnrc(settings), *(f"{p}/.yarnrc" for p in places))


def _carry_corepack(carrier: Carrier) -> None:
    """It downloads pnpm and Yarn themselves."""
    given = carrier.given
    if registry := carrier.keep_variables("COREPACK_", _COREPACK).get("npm-registry"):
        if token := given.get("COREPACK_NPM_TOKEN"):
            carrier.login(registry, logins.bearer(token))
        elif password := given.get("COREPACK_NPM_PASSWORD"):
            carrier.login(registry, logins.basic(given.get("COREPACK_NPM_USERNAME", ""), password))
