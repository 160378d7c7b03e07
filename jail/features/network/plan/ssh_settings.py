"""Copies of the caller's ssh settings, with only what names a host and picks a key.

Each file gets its own copy, so that ssh itself judges `Host`, `Match` and `Include` as outside.
"""

import fnmatch
import glob
import os
import re
import shlex

from jail.features.network.plan import ssh_keys as keys
from jail.plan.draft import Draft

DIRECTORY = "/etc/ssh/jail"
# None of these runs a program, names a file or holds a secret.
_PLAIN = """
hostname user port hostkeyalias proxyjump identitiesonly stricthostkeychecking
preferredauthentications pubkeyauthentication ciphers macs kexalgorithms hostkeyalgorithms
casignaturealgorithms pubkeyacceptedalgorithms pubkeyacceptedkeytypes requiredrsasize
compression connecttimeout serveraliveinterval serveralivecountmax loglevel requesttty
"""
_PLAIN_KEYWORDS = frozenset(_PLAIN.split())
_PLAIN_WORD = r"[\w.,:@%+^*?!\[\]/-]+"
_LINE = r"\s*(\w+)(?:\s*=\s*|\s+)(.*)"
_MATCH_FLAGS, _MATCH_NAMES = ("all", "canonical", "final"), ("host", "originalhost", "user")
_USER_KNOWN_HOSTS = ("~/.ssh/known_hosts", "~/.ssh/known_hosts2")
_SYSTEM_KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "/etc/ssh/ssh_known_hosts2")
_DEFAULT_KEYS = ("id_rsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk")
# The tokens that only ssh can fill in, as they depend on the connection.
_CONNECTION_TOKEN = r"%[hjknpr]"
_NO_HOST = "Host !*"
_NO_MATCH = "a Match section of your ssh settings is left out: the jail cannot judge it"
_NO_COMMAND = "a ProxyCommand of your ssh settings is not run in the jail; ProxyJump would be"
_MAX_FILES, _MAX_SETTINGS, _MAX_KNOWN_HOSTS = 64, 1 << 18, 1 << 21
_MAX_CANDIDATES = 256
_MOST_FILES_IN_A_SETTING = 32  # Ssh refuses more.


class Copier:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._copies: dict[str, str] = {}  # Of known_hosts files, by host path.
        self._count = self._files_read = 0
        self._hosts_with_keys: list[str] = []
        self._has_identities_only = False
        self.left_out: dict[str, None] = {}
        self.known_hosts = ""  # Every entry that was copied.

    def lines(self) -> list[str]:
        """What the jail's ssh_config begins with."""
        lines = self._include("config", self._draft.locate("~/.ssh"), ["*"])
        lines += self._include("ssh_config", "/etc/ssh", ["*"])
        lines.append(self._known_hosts(list(_USER_KNOWN_HOSTS)))
        if self._has_identities_only:
            # Where no key is named, that setting means the default keys, which the jail lacks.
            lines.append(" ".join(["Host *", *(f"!{name}" for name in self._hosts_with_keys)]))
            paths = (self._draft.locate(f"~/.ssh/{name}") for name in _DEFAULT_KEYS)
            lines += (self._identity(p) for p in paths if keys.public_half(self._draft.host, p))
        return [*lines, "Host *"]

    def _new_name(self, kind: str) -> str:
        self._count += 1
        return f"{DIRECTORY}/{kind}{self._count}"

    def _locate(self, given: str) -> str:
        """Fills in the variables and tokens that stand for the user and this machine."""
        host, machine = self._draft.host, os.uname().nodename
        tokens = {"%d": host.home, "%i": str(host.uid), "%u": host.account(None).name}
        tokens |= {"%l": machine, "%L": machine.partition(".")[0]}

        def value(found: re.Match[str]) -> str:
            return (host.variable(found[1]) if found[1] else tokens.get(found[0])) or found[0]

        return self._draft.locate(re.sub(r"%.|\$\{(\w+)\}", value, given))

    def _candidates(self, path: str) -> list[str]:
        """The files that `path` could mean, whatever the connection."""
        if not re.search(_CONNECTION_TOKEN, path.replace("%%", "")):
            return [path.replace("%%", "%")]
        parts = (re.sub(_CONNECTION_TOKEN, "*", glob.escape(part)) for part in path.split("%%"))
        found = self._matches("%".join(parts))
        if len(found) > _MAX_CANDIDATES:
            self._draft.warnings.append(f"only {_MAX_CANDIDATES} files are used for {path}")
        return found[:_MAX_CANDIDATES]

    def _read(self, path: str, limit: int) -> bytes:
        """Nothing from a file that a jail could have written: it could name any other file."""
        found = self._draft.host.resolve(path)
        if not found.is_file:
            return b""
        if not self._draft.accepts(found, path):
            if self._draft.earlier_tree(found) is None:  # Otherwise `accepts` has warned.
                self._draft.warnings.append(f"{path} is not used: jailed code could write it")
            return b""
        content = self._draft.host.read(path, limit + 1)
        if len(content) > limit:
            self._draft.warnings.append(f"{path} is not used: it is over {limit >> 10} KiB")
            return b""
        return content

    def _include(self, pattern: str, base: str, hosts: list[str]) -> list[str]:
        lines = []
        pattern = self._locate(pattern) if pattern.startswith("~") else os.path.join(base, pattern)
        for path in self._matches(pattern):
            self._files_read += 1
            if self._files_read == _MAX_FILES + 1:
                self._draft.warnings.append(f"only {_MAX_FILES} files of ssh settings are used")
            if self._files_read <= _MAX_FILES and (copied := self._copied(path, base, hosts)):
                self._draft.files[name := self._new_name("config")] = "\n".join([*copied, ""])
                lines.append(f"Include {name}")
        return lines

    def _matches(self, pattern: str) -> list[str]:
        directory, name = os.path.split(pattern)
        if not re.search(r"[*?\[]", pattern):
            return [pattern]
        found: list[str] = []
        for parent in self._matches(directory):
            names = fnmatch.filter(self._draft.host.names(parent), name)
            found += (f"{parent}/{n}" for n in names if name.startswith(".") or n[0] != ".")
        return found

    def _copied(self, path: str, base: str, hosts: list[str]) -> list[str]:
        lines: list[str] = []
        is_left_out = False
        for line in os.fsdecode(self._read(path, _MAX_SETTINGS)).splitlines():
            if not (setting := re.match(_LINE, line)):
                continue
            keyword, words = setting[1].lower(), _words(setting[2])
            if keyword in ("host", "match"):
                is_left_out = not _is_plain(words) or (keyword == "match" and _runs_or_looks(words))
                if is_left_out:
                    self.left_out[_NO_MATCH] = None
                lines.append(_NO_HOST if is_left_out else " ".join([keyword, *words]))
                hosts = [w for w in words if w[:1] != "!"] if keyword == "host" else ["*"]
            elif words and not is_left_out:
                lines += self._setting(keyword, words, base, hosts)
        return lines

    def _setting(self, keyword: str, words: list[str], base: str, hosts: list[str]) -> list[str]:
        if keyword == "include":
            return [line for word in words for line in self._include(word, base, hosts)]
        if keyword == "proxycommand":
            if words != ["none"]:
                self.left_out[_NO_COMMAND] = None
            return ["ProxyCommand none"]
        if keyword == "identityfile":
            self._hosts_with_keys += hosts
            return [self._identity(self._locate(words[0]))]
        if keyword == "userknownhostsfile":
            return [self._known_hosts(words)]
        if keyword == "identitiesonly":
            self._has_identities_only = True
        if keyword not in _PLAIN_KEYWORDS:
            return []
        if not _is_plain(words):
            self._draft.warnings.append(
                f"your ssh setting `{keyword}` is not used: its value has a space, a quote or "
                "another special character; give it with `ssh -o`"
            )
            return []
        return [" ".join([keyword, *words])]

    def _identity(self, path: str) -> str:
        """Ssh looks for the `.pub` beside a key that is missing, and then asks the agent."""
        name = self._new_name("key")
        start = re.search(rf"/[^/]*{_CONNECTION_TOKEN}", path)
        varying = path[start.start() :] if start else ""
        is_usable = re.fullmatch(rf"(?:[\w@+=, /-]|\.(?!\./)|{_CONNECTION_TOKEN})*", varying)
        if not is_usable or "%C" in path:
            self._draft.warnings.append(
                f"your ssh setting `IdentityFile {path}` is not used: it has %C, `..` or a "
                "special character; name the key's file without those"
            )
        elif start is None:
            self._copy_public_half(path.replace("%%", "%"), name)
        else:  # Each copy keeps the end of its path, where ssh fills in the tokens as outside.
            public = (each.removesuffix(".pub") for each in self._candidates(f"{path}.pub"))
            for key in dict.fromkeys([*self._candidates(path), *public]):
                if not key.endswith((".pub", "-cert")) or path.endswith(".pub"):
                    end = key.split("/")[-varying.count("/") :]
                    self._copy_public_half(key, "/".join([name, *end]))
            return f'IdentityFile "{name}{varying}"'
        return f"IdentityFile {name}"

    def _copy_public_half(self, path: str, name: str) -> None:
        if public := keys.public_half(self._draft.host, path):
            self._draft.files[f"{name}.pub"] = f"{public}\n"
        if certificate := keys.public_key(self._draft.host, f"{path}-cert.pub"):
            self._draft.files[f"{name}-cert.pub"] = f"{certificate}\n"

    def _known_hosts(self, given: list[str]) -> str:
        """As the system's files, so that ssh can still add to those in the jail's home."""
        paths = [path for each in given for path in self._candidates(self._locate(each))]
        paths += _SYSTEM_KNOWN_HOSTS
        for path in paths:
            if path not in self._copies:
                self._copies[path] = ""
                if entries := keys.known_hosts(self._read(path, _MAX_KNOWN_HOSTS)):
                    self._copies[path] = name = self._new_name("known_hosts")
                    self._draft.files[name] = entries
                    self.known_hosts += entries
        copies = [self._copies[path] for path in paths if self._copies[path]]
        if len(copies) > _MOST_FILES_IN_A_SETTING:
            merged = "".join(self._draft.files[copy] for copy in copies)
            copies = [self._new_name("known_hosts")]
            self._draft.files[copies[0]] = merged
        return f"GlobalKnownHostsFile {' '.join(copies) or '/dev/null'}"


def _words(arguments: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"(^|\s)#.*", "", arguments))
    except ValueError:
        return []


def _is_plain(words: list[str]) -> bool:
    return bool(words) and all(re.fullmatch(_PLAIN_WORD, word) for word in words)


def _runs_or_looks(criteria: list[str]) -> bool:
    """Whether a `Match` runs a program, or depends on something that differs in the jail."""
    words = iter(criteria)
    for word in words:
        name = word.lower().removeprefix("!")
        if name not in _MATCH_FLAGS and not (name in _MATCH_NAMES and next(words, None)):
            return True
    return False
