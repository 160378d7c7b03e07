"""Signing commits and tags in the jail, if it can reach the user's key or the key's agent."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.storage.settings import Settings, is_true
from jail.features.network.plan import ssh, ssh_keys as keys
from jail.plan.planner import JailDraft
from jail.plan.rules import Rules, decide as decide_path, within

PROGRAMS = {"gpg.program": "gpg", "gpg.ssh.program": "ssh-keygen", "gpg.x509.program": "gpgsm"}
_KEYRINGS = ("pubring.kbx", "pubring.gpg", "public-keys.d")


class Reach(NamedTuple):
    """Answers about the planned jail, for paths of the host."""

    rules: Rules
    workspace: str
    mounted_at: str
    env: Mapping[str, str]  # The variables that the profile grants.

    def name_of(self, path: str) -> str:
        if within(path, self.workspace):
            return self.mounted_at + path.removeprefix(self.workspace)
        return path

    def sees(self, path: str) -> bool:
        rule = decide_path(self.rules, self.name_of(path))
        return rule is not None and rule.from_host

    def hides(self, path: str) -> bool:
        rule = decide_path(self.rules, self.name_of(path))
        return rule is not None and not rule.visible


class _Key(NamedTuple):
    settings: Mapping[str, str]  # Those that name it in the jail.
    lacking: str | None  # What the user must do before the jail can sign with it.
    public: str | None = None  # If an ssh agent is to have it.


def decide(
    draft: JailDraft,
    reader: Reader,
    reach: Reach,
    effective: Mapping[str, Setting],
    outer: list[Setting],
    local: list[Setting],
) -> Settings:
    """`outer` and `local` are the settings that hold in the workspace at the launch."""
    asking = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated")
    is_wanted = any(is_true(effective[key].value) for key in asking if key in effective)
    kind = effective["gpg.format"].value if "gpg.format" in effective else "openpgp"
    if not (is_wanted or "user.signingkey" in effective or kind == "ssh"):
        return []
    if kind == "ssh":
        key = _ssh_key(draft, reader, reach, effective)
        named = [each.value for each in (*outer, *local) if each.key == "user.signingkey"]
        if key.public and named[-1:] == [effective["user.signingkey"].value]:
            draft.facts.add(ssh.SigningKey(key.public))
        if key.lacking is None and effective.get("user.signingkey") in local:
            _replace_local_path(draft, effective["user.signingkey"], key)
    else:
        key = _gpg_key(draft, reach, effective)
    # Git fails with the name of a program that does not exist, and so tells the fix.
    failing = f"/jail: the jail cannot reach your signing key; {key.lacking}"
    return [*key.settings.items(), *((each, failing) for each in PROGRAMS if key.lacking)]


def _ssh_key(
    draft: JailDraft, reader: Reader, reach: Reach, effective: Mapping[str, Setting]
) -> _Key:
    host, setting = draft.host, effective.get("user.signingkey")
    if setting is None:
        command = effective.get("gpg.ssh.defaultkeycommand")
        if command and command.value.split() == ["ssh-add", "-L"]:
            return _Key({command.key: command.value}, _lacking_agent(draft, reach))
        return _Key({}, "set user.signingKey to its public half")
    if setting.value.startswith(("key::", "ssh-")):
        written = setting.value.removeprefix("key::")
        return _Key({setting.key: setting.value}, _lacking_agent(draft, reach), written)
    file = host.resolve(reader.path(setting.value, draft.workspace))
    if reach.sees(file.path) and not keys.public_key(host, file.path):
        return _Key({setting.key: reach.name_of(file.path)}, None)
    public = keys.public_half(host, file.path)
    if public is None:
        return _Key({}, "set user.signingKey to its public half")
    return _Key({setting.key: f"key::{public}"}, _lacking_agent(draft, reach), public)


def _replace_local_path(draft: JailDraft, local: Setting, key: _Key) -> None:
    """The repository's own setting would win over the jail's, and name a file that is not there."""
    value = key.settings[local.key]
    if value.startswith("key::") and value != local.value:
        draft.variables["GIT_CONFIG_PARAMETERS"] = f"'{local.key}={value}'"


def _lacking_agent(draft: JailDraft, reach: Reach) -> str | None:
    socket = reach.env.get("SSH_AUTH_SOCK", "")
    if socket.startswith("/") and reach.sees(draft.host.resolve(socket).path):
        return None
    agent, is_granted = ssh.find_agent(draft), "SSH_AUTH_SOCK" in draft.variables
    if agent.socket is None:
        return f"{agent.problem}; {agent.fix}" + ("" if is_granted else ", with --ssh-agent")
    if is_granted and not (draft.request.needs_ssh_agent or draft.profile.ask):
        return "to let your agent sign commits, add --ssh-agent"
    return None if is_granted else "once `ssh-add -l` lists that key, add --ssh-agent"


def _gpg_key(draft: JailDraft, reach: Reach, effective: Mapping[str, Setting]) -> _Key:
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
