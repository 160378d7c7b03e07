"""What a jail with network is told: where its proxy is, and whom to trust."""

import dataclasses
import os
import re
from typing import NamedTuple

from jail.errors import ProfileError
from jail.plan import grants
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank
from jail.policy.profile import Credential, Profile

BUNDLE = "/run/jail/ca.pem"
_FIRST_PORT = 61128  # Above the range that the kernel hands out.
_PROXY = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
_NO_PROXY = ("NO_PROXY", "no_proxy")
_TRUST = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "npm_config_cafile",
)
VARIABLES = (*_PROXY, *_NO_PROXY, *_TRUST, "NODE_USE_ENV_PROXY")
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch, Gentoo, NixOS, Guix
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora, RHEL
    "/etc/pki/tls/certs/ca-bundle.crt",  # Their older name for it
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # Alpine
)
_CERTIFICATE = rb"-----BEGIN CERTIFICATE-----[\w\s+/=]+-----END CERTIFICATE-----"


class Network(NamedTuple):
    proxy_port: int | None = None
    bundle: str = ""
    credentials: tuple[Credential, ...] = ()  # With their files as absolute paths.


def without_unset_credentials(draft: Draft, profile: Profile) -> Profile:
    """Leave out the optional credentials that have no value on this host."""
    kept = tuple(c for c in profile.credentials if not c.optional or _has_value(draft, c))
    if kept == profile.credentials:
        return profile
    return dataclasses.replace(profile, credentials=kept)


def _has_value(draft: Draft, credential: Credential) -> bool:
    if credential.file:
        return bool(draft.host.resolve(draft.locate(credential.file)).mode)
    return bool((draft.host.variable(credential.env) or "").strip())


def add(draft: Draft, profile: Profile) -> Network:
    for port in set(profile.ports) & set(profile.publish):
        raise ProfileError(f"port {port} cannot be both allowed and published")
    for key, hosts in (("allow", profile.allow_hosts), ("deny", profile.deny_hosts)):
        if "any" in hosts:
            draft.warnings.append(
                f'network.{key}: "any" means the one host of that name; for every host, write "*"'
            )
    if not (profile.reachable or profile.ask):
        return Network()
    from jail.policy.hosts import Destination, Pattern

    taken = {*profile.ports, *profile.publish}
    port = next(port for port in range(_FIRST_PORT, 65536) if port not in taken)
    # No ALL_PROXY: a SOCKS URL there crashes httpx.
    draft.variables |= dict.fromkeys(_PROXY, f"http://127.0.0.1:{port}")
    draft.variables |= dict.fromkeys(_TRUST, BUNDLE) | {"NODE_USE_ENV_PROXY": "1"}
    named = (Destination(Pattern.parse(text).host, 0) for text in profile.reachable)
    if not (profile.ask or any(destination.is_loopback for destination in named)):
        draft.variables |= dict.fromkeys(_NO_PROXY, "localhost,127.0.0.1,::1")
    located = []
    for credential in profile.credentials:
        if credential.file:
            found = draft.host.resolve(draft.locate(credential.file))
            grants.refuse_planted(draft, found, f"network.credentials: {credential.file}")
            draft.restrict(draft.locate(credential.file), Access.HIDE, "a credential", Rank.HIDE)
            credential = credential._replace(file=found.path)
        located.append(credential)
    draft.files[BUNDLE] = bundle = _bundle(draft)
    return Network(port, bundle, tuple(located))


def _bundle(draft: Draft) -> str:
    """The system's authorities and any that the caller adds: certificates only, never a key."""
    named = [path for name in (*_TRUST, "NIX_SSL_CERT_FILE") if (path := draft.host.variable(name))]
    directories = (draft.host.variable("SSL_CERT_DIR") or "").split(":")
    if not any(draft.host.resolve(path).is_file for path in _SYSTEM_BUNDLES):
        directories.append("/etc/ssl/certs")
    for directory in filter(os.path.isabs, directories):
        if draft.accepts(draft.host.resolve(directory), directory):
            named += (f"{directory}/{name}" for name in draft.host.names(directory))
    found = (draft.host.resolve(os.path.abspath(path)) for path in (*_SYSTEM_BUNDLES, *named))
    paths = dict.fromkeys(entry.path for entry in found if draft.accepts(entry, entry.path))
    texts = (draft.host.read(path, 1 << 22) for path in paths)
    blocks = dict.fromkeys(block for text in texts for block in re.findall(_CERTIFICATE, text))
    return "".join(block.decode() + "\n" for block in blocks)
