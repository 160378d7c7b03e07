"""The keys of an `.npmrc`: which are harmless, and which make up a login."""

import re

from jail.features.packages.plan import formats, logins
from jail.features.packages.plan.carrier import AUTHORITY, SOURCE, Carrier, plain
from jail.features.packages.plan.formats import Table
from jail.features.packages.plan.logins import Header, Url

KEYS = plain("""
ignore-scripts allow-scripts strict-allow-scripts allow-git allow-remote allow-file allow-directory
before min-release-age min-release-age-exclude audit audit-level engine-strict strict-peer-deps
legacy-peer-deps package-lock save-exact save-prefix offline prefer-offline prefer-online
replace-registry-host omit-lockfile-registry-resolved always-auth strict-ssl fund update-notifier
fetch-retries fetch-timeout fetch-retry-mintimeout fetch-retry-maxtimeout maxsockets
minimum-release-age minimum-release-age-exclude minimum-release-age-strict
minimum-release-age-ignore-missing-time trust-policy trust-policy-exclude trust-policy-ignore-after
trust-lockfile block-exotic-subdeps strict-dep-builds ignore-dep-scripts ignore-pnpmfile
only-built-dependencies never-built-dependencies allow-builds enable-pre-post-scripts
verify-store-integrity verify-deps-before-run frozen-lockfile strict-peer-dependencies
manage-package-manager-versions package-manager-strict
""") | {"registry": SOURCE, "cafile": AUTHORITY}
_OF_A_LOGIN = re.compile(
    r"(?:(//.*?):(?:(@[^:/]+):)?)?(_authToken|_auth|_password|username|tokenHelper|keyfile|key)"
)


def is_scope(key: str) -> bool:
    return re.fullmatch(r"@[\w.~-]+:registry", key) is not None


def login_fields(settings: Table) -> dict[tuple[str, str], dict[str, str]]:
    """By `//host/path/` and by scope, either of which may be empty."""
    found: dict[tuple[str, str], dict[str, str]] = {}
    for key, value in settings.items():
        if (parts := _OF_A_LOGIN.fullmatch(key)) and value:
            found.setdefault((parts[1] or "", parts[2] or ""), {})[parts[3]] = str(value)
    return found


def header_of(fields: dict[str, str]) -> Header | None:
    for name, make in (("_authToken", logins.bearer), ("_auth", logins.pair)):
        if name in fields:
            return logins.raw(fields[name]) if "${" in fields[name] else make(fields[name])
    if "${" in fields.get("_password", ""):
        return logins.raw(fields["_password"])  # `Carrier.login` says what is wrong with it.
    if "username" in fields and "_password" in fields:
        return logins.basic(fields["username"], logins.decoded(fields["_password"]))
    return None


class Reader:
    """Goes through the user's files, the weakest first."""

    def __init__(self, carrier: Carrier) -> None:
        self._carrier = carrier
        self._default: str | None = None
        self.schemes: dict[str, str] = {}  # Of each host that the user's own settings name.
        self.has_logins = False

    def load(self, path: str) -> Table:
        expand, found = self._carrier.expand, self._carrier.load(path, formats.parse_npmrc)
        return self._take(
            {expand(k): expand(v) if isinstance(v, str) else v for k, v in found.items()}
        )

    def take_variables(self, prefix: str) -> None:
        carrier, others = self._carrier, {}
        own = {
            n[len(prefix) :]: v for n, v in carrier.given.items() if n.upper().startswith(prefix)
        }
        scopes = dict.fromkeys(filter(is_scope, map(str.lower, own)), SOURCE)
        self.note_registries(carrier.keep_variables(prefix, KEYS | scopes))
        for name, value in own.items():
            key = name if name.startswith("//") else name.lower().replace("token", "Token")
            others[key] = value
        self._take_logins(others)

    def _take(self, settings: Table) -> Table:
        carrier = self._carrier
        kept = carrier.keep(settings, KEYS | dict.fromkeys(filter(is_scope, settings), SOURCE))
        self.has_logins |= any(value != settings[key] for key, value in kept.items())
        for certificate in formats.listed(settings.get("ca")):
            carrier.trust(certificate.replace("\\n", "\n"))
        self.note_registries(kept)
        return kept | self._take_logins(settings)

    def note_registries(self, settings: Table) -> None:
        for key, value in settings.items():
            if (key == "registry" or is_scope(key)) and (url := Url.parse(str(value))):
                self.schemes[url.host] = url.scheme
                if key == "registry":
                    self._default = f"//{url.host}{url.path.rstrip('/')}/"

    def url_of(self, registry: str) -> str:
        """The keys of logins leave out the scheme."""
        return f"{self.schemes.get(registry.split('/')[2], 'https')}:{registry}"

    def _take_logins(self, settings: Table) -> Table:
        """Returns a placeholder's key and value for each."""
        carrier, placeholders = self._carrier, {}
        for (named, scope), fields in login_fields(settings).items():
            self.has_logins = True
            registry, header = named or self._default, header_of(fields)
            if registry is None:
                carrier.lose("the default registry", "put //HOST/: before its key")
            elif "${" in registry:
                continue
            elif header:
                url = self.url_of(registry)
                self.schemes.setdefault(registry.split("/")[2], "https")
                placeholder = carrier.login(url, header)
                if url.startswith("https:"):
                    key = ":".join(filter(None, [registry, scope, "_authToken"]))
                    placeholders[key] = placeholder
            elif fields.keys() - {"username"}:
                carrier.lose(registry, "jail runs no helper, and passes on no client's key")
        return placeholders
