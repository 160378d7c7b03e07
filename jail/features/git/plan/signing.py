"""Signing commits and tags in the jail, if it can reach the user's key or the key's agent."""

import shlex
from collections.abc import Mapping
from typing import NamedTuple

from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.storage.settings import Settings, is_true
from jail.features.network.plan import ssh, ssh_keys as keys
from jail.plan.planner import JailDraft
from jail.plan.rules import Rules, decide as decide_path, moved

KEY = "user.signingkey"
_ASKING = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated")
CHOOSING = (KEY, "gpg.format", *_ASKING)
_NO_PUBLIC_KEY = "set user.signingKey to its public half"
_KEYRINGS = ("pubring.kbx", "pubring.gpg", "public-keys.d")


class Reach(NamedTuple):
    """Answers about the planned jail, for paths of the host."""

    rules: Rules
    workspace: str
    mounted_at: str
    env: Mapping[str, str]  # The variables that the profile grants.

    def name_of(self, path: str) -> str:
        return moved(path, self.workspace, self.mounted_at)

    def sees(self, path: str) -> bool:
        rule = decide_path(self.rules, self.name_of(path))
        return rule is not None and rule.from_host

    def hides(self, path: str) -> bool:
        rule = decide_path(self.rules, self.name_of(path))
        return rule is not None and not rule.visible


class _SshKey(NamedTuple):
    name: str  # As the jail's git must have it.
    lacking: str | None  # What the user must do before the jail can sign with it.


class Signing:
    """Under `includeIf`, any of several keys and formats may come to hold."""

    def __init__(
        self,
        draft: JailDraft,
        reader: Reader,
        reach: Reach,
        possible: list[Setting],
        local: list[Setting],
    ) -> None:
        self._draft, self._reader, self._reach, self._local = draft, reader, reach, local
        self._possible = [*possible, *local]
        self._may_use_ssh = any(each[:2] == ("gpg.format", "ssh") for each in self._possible)

    def name_in_jail(self, key: Setting) -> str:
        return self._ssh_key(key).name if self._may_use_ssh else key.value

    def failing(self, holding: list[Setting]) -> Settings:
        """Git fails by itself where it cannot sign. With these, it also tells the fix."""
        effective = {setting.key: setting for setting in holding}
        is_asked = any(is_true(effective[key].value) for key in _ASKING if key in effective)
        lacking: dict[str, str | None] = {}
        if "gpg.format" in effective and effective["gpg.format"].value == "ssh":
            lacking["gpg.ssh.program"] = self._lacking_ssh(effective.get(KEY))
        elif is_asked or KEY in effective:
            fix = _lacking_gpg(self._draft, self._reach)
            lacking |= {"gpg.program": fix, "gpg.x509.program": fix}
        # There is no such program, so git prints its name.
        said = "/jail: the jail cannot reach your signing key"
        return [(key, f"{said}; {lacking[key]}") for key in lacking if lacking[key]]

    def _lacking_ssh(self, likeliest: Setting | None) -> str | None:
        """None if the jail can sign with any of the keys."""
        named = [likeliest, *(each for each in self._possible if each.key == KEY)]
        fixes = [self._ssh_key(key).lacking for key in named if key]
        commands = (s.value for s in self._possible if s.key == "gpg.ssh.defaultkeycommand")
        if not likeliest and ["ssh-add", "-L"] in map(str.split, commands):
            fixes.append(_lacking_agent(self._draft, self._reach))
        return next(iter(fixes), _NO_PUBLIC_KEY) if all(fixes) else None

    def _ssh_key(self, setting: Setting) -> _SshKey:
        draft, reach = self._draft, self._reach
        if setting.value.startswith(("key::", "ssh-")):
            return _SshKey(setting.value, _lacking_agent(draft, reach))
        file = draft.host.resolve(self._reader.path(setting.value, draft.workspace))
        if file.is_file and reach.sees(file.path) and not keys.public_key(draft.host, file.path):
            return _SshKey(reach.name_of(file.path), None)
        if public := keys.public_half(draft.host, file.path):
            return _SshKey(f"key::{public}", _lacking_agent(draft, reach))
        return _SshKey(setting.value, _NO_PUBLIC_KEY)

    def prepare(self, in_workspace: list[Setting]) -> None:
        """For the key that these settings choose."""
        setting = {each.key: each for each in in_workspace}.get(KEY)
        if setting is None or not self._may_use_ssh:
            return
        key = self._ssh_key(setting)
        if key.name.startswith(("key::", "ssh-")):
            self._draft.facts.add(ssh.SigningKey(key.name.removeprefix("key::")))
        # The repository's own setting would win over the jail's, and name a file that is not there.
        is_replaced = key.name.startswith("key::") and key.name != setting.value
        if is_replaced and key.lacking is None and setting in self._local:
            self._draft.variables["GIT_CONFIG_PARAMETERS"] = f"'{KEY}={key.name}'"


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


def _lacking_gpg(draft: JailDraft, reach: Reach) -> str | None:
    """Gpg needs the public keyring, and looks for its agent beside it when there is no /run."""
    host = draft.host
    named = host.variable("GNUPGHOME")
    home = host.resolve(draft.locate(reach.env.get("GNUPGHOME") or named or "~/.gnupg")).path
    keyrings = [path for name in _KEYRINGS if host.resolve(path := f"{home}/{name}").mode]
    has_keys = any(reach.sees(f"{home}/{name}") for name in ("S.gpg-agent", "private-keys-v1.d"))
    if has_keys and any(map(reach.sees, keyrings)) and (not named or "GNUPGHOME" in reach.env):
        return None
    if not (keyrings and host.resolve(socket := f"{home}/S.gpg-agent").mode):
        return "sign it outside, or use an SSH key and grant its agent"
    options = ["--write", socket, "--read", keyrings[0]]
    if named:
        options += ["--env", "GNUPGHOME"]
    return f"to sign through gpg-agent, add {shlex.join(options)}"
