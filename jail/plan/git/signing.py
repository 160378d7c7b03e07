"""Signing commits and tags in the jail, if it can reach the user's key or the key's agent."""

import os
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from jail.plan.draft import Draft
from jail.plan.git import config as git_config
from jail.plan.git.config import Reader, Setting
from jail.plan.git.scopes import Reach, Scopes

_FOR_COMMITS, _FOR_TAGS = ("commit.gpgsign",), ("tag.gpgsign", "tag.forcesignannotated")
_PUBLIC_KEY_TYPES = ("ssh-", "ecdsa-", "sk-")
_KEYRINGS = ("pubring.kbx", "pubring.gpg", "public-keys.d")


class Signing(NamedTuple):
    settings: tuple[tuple[str, str], ...] = ()
    commit_caveats: tuple[str, ...] = ()
    tag_caveats: tuple[str, ...] = ()


class _Key(NamedTuple):
    settings: Mapping[str, str]  # Those that name it in the jail.
    lacking: str | None  # What the user must do before the jail can sign with it.


def decide(draft: Draft, reader: Reader, reach: Reach, scopes: Scopes) -> Signing:
    outer = {setting.key: setting for setting in scopes.outer}
    effective = outer | scopes.local
    # Where the repository itself asks for a signature, git in the jail signs or fails.
    wanted = [
        key
        for key in _FOR_COMMITS + _FOR_TAGS
        if key in outer and key not in scopes.local and git_config.is_true(outer[key].value)
    ]
    kind = effective["gpg.format"].value if "gpg.format" in effective else "openpgp"
    if not (wanted or "user.signingkey" in effective or kind == "ssh"):
        return Signing()
    if kind == "ssh":
        key = _ssh_key(draft, reader, reach, effective)
    else:
        key = _gpg_key(draft, reach, effective)
    settings = (("gpg.format", kind), *key.settings.items())
    if key.lacking is None:
        return Signing((*settings, *((name, "true") for name in wanted)))
    caveat = (f"it is not signed, as the jail cannot reach your key; {key.lacking}",)
    return Signing(
        settings,
        caveat if any(name in wanted for name in _FOR_COMMITS) else (),
        caveat if any(name in wanted for name in _FOR_TAGS) else (),
    )


def _ssh_key(draft: Draft, reader: Reader, reach: Reach, effective: Mapping[str, Setting]) -> _Key:
    host, setting = draft.host, effective.get("user.signingkey")
    if setting is None:
        command = effective.get("gpg.ssh.defaultkeycommand")
        if command and command.value.split() == ["ssh-add", "-L"]:
            return _Key({command.key: command.value}, _lacking_agent(draft, reach))
        return _Key({}, "set user.signingKey to its public half")
    if setting.value.startswith(("key::", "ssh-")):
        return _Key({setting.key: setting.value}, _lacking_agent(draft, reach))
    file = host.resolve(reader.path(setting.value, draft.workspace))
    if reach.sees(file.path) and not _public_key(draft, file.path):
        return _Key({setting.key: reach.name_of(file.path)}, None)
    public = _public_key(draft, file.path) or _public_key(draft, f"{file.path}.pub")
    if public is None:
        return _Key({}, "set user.signingKey to its public half")
    return _Key({setting.key: f"key::{public}"}, _lacking_agent(draft, reach))


def _public_key(draft: Draft, path: str) -> str | None:
    words = os.fsdecode(draft.host.read(path, 1 << 14)).split()
    if len(words) > 1 and words[0].startswith(_PUBLIC_KEY_TYPES) and words[1].startswith("AAAA"):
        return " ".join(words[:2])
    return None


def _lacking_agent(draft: Draft, reach: Reach) -> str | None:
    socket = reach.env.get("SSH_AUTH_SOCK", "")
    if socket.startswith("/") and reach.sees(draft.host.resolve(socket).path):
        return None
    return 'to sign through ssh-agent, add --write "$SSH_AUTH_SOCK" --env SSH_AUTH_SOCK'


def _gpg_key(draft: Draft, reach: Reach, effective: Mapping[str, Setting]) -> _Key:
    """Gpg needs the public keyring, and looks for its agent beside it when there is no /run."""
    host, setting = draft.host, effective.get("user.signingkey")
    settings = {setting.key: setting.value} if setting else {}
    named = host.variable("GNUPGHOME")
    home = host.resolve(draft.locate(reach.env.get("GNUPGHOME") or named or "~/.gnupg")).path
    keyrings = [path for name in _KEYRINGS if host.resolve(path := f"{home}/{name}").mode]
    has_keys = any(reach.sees(f"{home}/{name}") for name in ("S.gpg-agent", "private-keys-v1.d"))
    if has_keys and any(map(reach.sees, keyrings)) and (not named or "GNUPGHOME" in reach.env):
        return _Key(settings, None)
    if not (keyrings and host.resolve(socket := f"{home}/S.gpg-agent").mode):
        return _Key(settings, "sign it outside, or use an SSH key and grant its agent")
    options = ["--write", socket, "--read", keyrings[0]]
    if named:
        options += ["--env", "GNUPGHOME"]
    return _Key(settings, f"to sign through gpg-agent, add {shlex.join(options)}")
