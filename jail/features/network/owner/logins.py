"""Adding a registry's login to a request. No network I/O."""

import re
from collections.abc import Sequence

from jail.features.network.owner import fields
from jail.features.network.owner.connector import Refused
from jail.features.network.owner.fields import Headers
from jail.features.network.plan.logins import Login
from jail.policy.hosts import Destination

# npm's audit is the one question that registries take by POST.
_AUDIT = re.compile(rb"(/[\w@-][\w@.-]*)*/-/npm/v1/security/(advisories/bulk|audits(/quick)?)")


def add(method: bytes, target: bytes, headers: Headers, logins: Sequence[Login]) -> Headers:
    """`logins` are those of the request's server. A login of the client's own is left alone."""
    if not logins:
        return headers
    given = b" ".join(value for name, value in headers if name.lower() == b"authorization")
    named = next((login for login in logins if login.placeholder.encode() in given), None)
    if not (method in (b"GET", b"HEAD") or (method == b"POST" and _AUDIT.fullmatch(target))):
        if named:
            raise Refused(
                Destination(named.host, named.port),
                "the login from your package settings serves only downloads",
                "to publish from a jail, give it the token under [[network.credentials]]",
            )
        return headers
    login = named or _closest(target, logins)
    header = login.header.encode()
    has_own = given or any(name.lower() == header.lower() for name, _ in headers)
    # A forge serves git on the same host, and would refuse a token that is meant for packages.
    if not named and (has_own or b"service=git-" in target):
        return headers
    return [*fields.without(headers, b"authorization"), (header, login.value.encode())]


def _closest(target: bytes, logins: Sequence[Login]) -> Login:
    """A registry's files often lie beside its index, so the path need not match in full."""

    def closeness(login: Login) -> tuple[bool, int]:
        own, shared = login.path.encode().rstrip(b"/").split(b"/"), 0
        for mine, asked in zip(own, target.split(b"/"), strict=False):
            if mine != asked:
                break
            shared += 1
        return shared == len(own), shared

    return max(reversed(logins), key=closeness)
