"""A jail's network: its proxy's port, its credentials, and the authorities that it trusts."""

import dataclasses
import os
import re
from typing import NamedTuple

from jail.features.network.plan import clients
from jail.features.network.plan.logins import GitRemotes, Login, Registries
from jail.plan import grants
from jail.plan.draft import Draft
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import Access, Rank
from jail.policy.profile import Credential, Profile
from jail.protocol.spec import Spec

_FIRST_PORT = 61128  # Above the range that the kernel hands out.
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch, Gentoo, NixOS, Guix
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/pki/tls/certs/ca-bundle.crt",  # Their older name for it
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # Alpine
)
_REMOTE = r"(?:[\w+]+://)?(?:[^/]*@)?([\w.-]+)[:/]"
_CERTIFICATE = rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----"


class Egress(NamedTuple):
    proxy_port: int | None = None
    bundle: str = ""
    credentials: tuple[Credential, ...] = ()  # With their files as absolute paths.
    # What Java's own stores hold, if the jail gets one store in their place.
    java_stores: tuple[bytes, ...] | None = None
    logins: tuple[Login, ...] = ()  # Those whose hosts are allowed, or may be on a yes.
    git_hosts: tuple[str, ...] = ()


class ProxyPlanner(Planner):
    def add_defaults(self) -> None:
        draft, listed = self.draft, self.draft.profile.credentials
        kept = tuple(c for c in listed if not c.optional or _has_value(draft, c))
        draft.profile = dataclasses.replace(draft.profile, credentials=kept)
        # A jail that holds no value for a credential must not be handed the real one later.
        draft.fixed_variables |= {c.env: None for c in listed}
        draft.fixed_variables |= {c.env: c.placeholder for c in kept}
        self._egress = _add(draft, draft.profile)
        for file in filter(None, (c.file for c in listed)):  # A missing one may yet appear.
            draft.restrict(draft.locate(file), Access.HIDE, "a credential", Rank.HIDE)
        draft.facts.add(self._egress)

    def adjust_spec(self, spec: Spec) -> Spec:
        proxy_ports = filter(None, [self._egress.proxy_port])
        listen = (*self.draft.profile.ports, *proxy_ports)
        return spec._replace(listen=listen, has_gateway=self._egress.proxy_port is not None)

    def conclude(self, plan: Plan) -> None:
        plan.facts.add(self._egress)


def of(plan: Plan) -> Egress:
    return plan.facts.get(Egress) or Egress()


def _has_value(draft: Draft, credential: Credential) -> bool:
    if credential.file:
        return bool(draft.host.resolve(draft.locate(credential.file)).mode)
    return bool((draft.host.variable(credential.env) or "").strip())


def _add(draft: JailDraft, profile: Profile) -> Egress:
    profile.check_ports()
    for key, hosts in (("allow", profile.allow_hosts), ("deny", profile.deny_hosts)):
        if "any" in hosts:
            draft.warnings.append(
                f'network.{key}: "any" means the one host of that name; for every host, write "*"'
            )
    if not (profile.reachable or profile.ask):
        return Egress()
    from jail.policy.hosts import Destination, Rules  # `ipaddress` is slow to load.

    taken = {*profile.ports, *(own for _, own in profile.published_ports)}
    port = next(port for port in range(_FIRST_PORT, 65536) if port not in taken)
    clients.use_proxy(draft, port)
    located = []
    for credential in profile.credentials:
        if credential.file:
            found = draft.host.resolve(draft.locate(credential.file))
            grants.refuse_planted(draft, found, f"network.credentials: {credential.file}")
            credential = credential._replace(file=found.path)
        located.append(credential)
    added = _added_authorities(draft)
    registries = draft.facts.get(Registries) or Registries()
    rules, logins = Rules(profile.reachable, profile.deny_hosts), []
    for login in registries.logins:
        decision = rules.by_name(Destination(login.host, login.port))
        if decision.allowed or (decision.askable and profile.ask):
            logins.append(login)
    bundle = _bundle(draft, added, registries.authorities)
    clients.use_bundle(draft, bundle)
    if not (located or added or logins or registries.authorities or profile.reads_tls):
        return Egress(port, bundle)
    clients.replace_other_stores(draft)
    stores = _java_stores(draft)
    return Egress(port, bundle, tuple(located), stores, tuple(logins), _git_hosts(draft))


def _git_hosts(draft: JailDraft) -> tuple[str, ...]:
    """Of both forms, `https://HOST/path` and `user@HOST:path`."""
    found = (re.match(_REMOTE, url) for url in draft.facts.get(GitRemotes) or ())
    return tuple(match[1].lower() for match in found if match)


def _java_stores(draft: Draft) -> tuple[bytes, ...]:
    """A company's authority is often only here, where `keytool` put it."""
    on_path = (draft.host.resolve(f"{entry}/java") for entry in draft.host.search_path())
    java = next((found for found in on_path if found.is_program and draft.is_trusted(found)), None)
    homes = [draft.host.variable("JAVA_HOME")]
    if java:
        homes.append(os.path.dirname(os.path.dirname(java.path)))
    stores = (
        draft.host.resolve(os.path.abspath(f"{home}/{part}/security/cacerts"))
        for home in filter(None, homes)
        for part in ("lib", "jre/lib")
    )
    paths = dict.fromkeys(store.path for store in stores if draft.accepts(store, store.path))
    return tuple(draft.host.read(path, 1 << 22) for path in paths)


def _added_authorities(draft: Draft) -> list[str]:
    """The files that may hold authorities besides those of the system's bundle."""
    values = map(draft.host.variable, (*clients.TRUST_VARIABLES, "NIX_SSL_CERT_FILE"))
    named = [path for path in values if path]
    directories = (draft.host.variable("SSL_CERT_DIR") or "").split(":")
    if not any(draft.host.resolve(path).is_file for path in SYSTEM_BUNDLES):
        directories.append("/etc/ssl/certs")
    for directory in filter(os.path.isabs, directories):
        if draft.accepts(draft.host.resolve(directory), directory):
            named += (f"{directory}/{name}" for name in draft.host.names(directory))
    return named


def _bundle(draft: Draft, named: list[str], more: tuple[str, ...]) -> str:
    """The system's authorities and any that the caller adds: certificates only, never a key."""
    found = (draft.host.resolve(os.path.abspath(path)) for path in (*SYSTEM_BUNDLES, *named))
    paths = dict.fromkeys(entry.path for entry in found if draft.accepts(entry, entry.path))
    texts = [*(draft.host.read(path, 1 << 22) for path in paths), *map(os.fsencode, more)]
    blocks = dict.fromkeys(block for text in texts for block in re.findall(_CERTIFICATE, text))
    return "".join(block.decode() + "\n" for block in blocks)
