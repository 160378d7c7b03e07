"""The logins in the workspace's own `.npmrc`, which the jail reads without their values."""

import contextlib
import os
import re
from hashlib import sha256

from jail.features.packages.plan import formats, npmrc
from jail.features.packages.plan.carrier import Carrier
from jail.features.packages.plan.errors import NotCarried
from jail.plan import untrusted
from jail.plan.draft import Draft

_MOST_LOGINS = 32
_LOGIN_VARIABLE = re.compile(r"\$\{(\w{0,64}(?:TOKEN|AUTH|PASSWORD|KEY|SECRET|_PAT))\}", re.ASCII)


def take_logins(carrier: Carrier, reader: npmrc.Reader) -> None:
    """The file is the project's, so a fault in it stops nothing, and it gets no variable."""
    draft = carrier.draft
    found = draft.host.resolve(path := f"{draft.workspace}/.npmrc")
    if not (draft.profile.has_host_workspace and found.is_file) or found.links:
        return
    carrier.origin = path
    with contextlib.suppress(NotCarried, ValueError):
        settings = formats.parse_npmrc(carrier.text_of(path))
        for (registry, _), fields in list(npmrc.login_fields(settings).items())[:_MOST_LOGINS]:
            if not (registry and (header := npmrc.header_of(fields))):
                continue
            host = registry.split("/")[2][:255]
            if "${" in header.value:
                # For want of a variable, pnpm 10 would ignore the whole file, and its registry.
                carrier.variables |= dict.fromkeys(_LOGIN_VARIABLE.findall(header.value)[:1], "")
                if not any(f"${{{c.env}}}" in header.value for c in draft.profile.credentials):
                    why = "a project cannot ask for your variables; use [[network.credentials]]"
                    carrier.lose(host, why)
            elif host not in reader.schemes and (tree := _could_have_chosen(draft, path, host)):
                carrier.lose(host, untrusted.reason(tree))
            else:
                carrier.login(reader.url_of(registry), header)


def _could_have_chosen(draft: Draft, path: str, host: str) -> str | None:
    """The tree through which a jail could have put `host` there.

    A host that the file named before any jail could write it is noted, and stays trusted.
    """
    name = sha256(os.fsencode(f"{path}\0{host}")).hexdigest()
    note = f"{draft.host.resolve(draft.host.state_dir).path}/registries-v1/{name}"
    if tree := untrusted.Record(draft.host).tree_of(path):
        return None if draft.host.resolve(note).is_file else tree
    draft.notes.append(note)
    return None
