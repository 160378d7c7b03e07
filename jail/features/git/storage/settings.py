"""Which of git's settings go into a jail, and which few of a jail's come out."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jail.policy.git_logins import without_login

Settings = list[tuple[str, str]]
Values = dict[str, list[str]]  # By key, in the file's order.
Changes = dict[str, list[str] | None]  # None for a key that is unset.
LISTING = ("config", "--list", "-z", "--show-scope", "--show-origin")

# Of the user's system and global settings, these sections shape git's work and hold no login.
_SECTIONS = """
add advice alias am apply author blame branch checkout clean clone color column commit committer
core diff feature fetch filter format fsck gc gpg grep hook i18n index init lfs log mailinfo
mailmap merge notes pack pretty protocol pull push rebase remote repack rerere revert safe stash
status submodule tag trailer transfer user versionsort worktree
"""
_LOGINS = ("credential", "http", "sendemail", "imap")
# jail marks what came from a jail in the host's config, where no command can undo that, and where
# it follows a move or a copy. The second has the URLs that a jail gave that remote.
MADE_BY_JAIL, _ADDED_BY_JAIL = "jail.made", "remote.*.addedbyjail"
_ORIGINS = (MADE_BY_JAIL, _ADDED_BY_JAIL)
# These name what only the host has. `include` is followed there, and the format is the jail's own.
_OF_THE_HOST = """
core.askpass core.pager core.sshcommand core.gitproxy core.fsmonitor init.templatedir
core.repositoryformatversion extensions.refstorage
"""
_MAY_HOLD_A_SECRET = (
    r"(?i)://[^/\s]*:[^/\s]*@|pass(w|in|out|phrase|\b)|secret|token|bearer|key[= ]|\s-k\s"
)
_NAMES_A_LOGIN = r"(?i)://[^/]*@|^remote\..*\.proxy$|^(?!alias\.).*(token|secret|pass(word)?)$"
_COMMAND = r"alias\..*|.*\.(clean|smudge|process|driver|cmd|command|textconv|external|program)"
_WITHHELD = "echo >&2 'jail: this command was not passed on, as it may hold a secret'; false"
ANY_USER = "x-access-token"  # Forges take any name with a token.
# Git's upkeep would outlive a command. Without detaching, it ends with the one that started it.
IN_A_JAIL = [("gc.autodetach", "false"), ("maintenance.autodetach", "false")]

_BOOLEAN = r"(?i:true|false|yes|no|on|off|1|0)"
_REF = r"[^\x00-\x20\x7f~^:?*[\\]+"
_PERSON = r"[^\x00-\x1f\x7f=[\]\\]*"
_REMOTE = r"\w[\w.-]*"
_URL = (
    r"(https?://|ssh://(\w[\w.-]*@)?)\w[\w.-]*(:\d+)?/[\w.~/+%-]*|\w[\w.-]*@\w[\w.-]*:\w[\w.~/+-]*"
)
_LOCAL_URL = r"(file://)?\.{0,2}/[^\x00-\x1f:]*"
# None of these runs a program. `*` stands for any subsection.
_INERT = {
    "user.name": _PERSON,
    "user.email": _PERSON,
    "branch.*.merge": f"refs/{_REF}",
    "branch.*.rebase": f"{_BOOLEAN}|merges",
    "pull.rebase": f"{_BOOLEAN}|merges",
    "pull.ff": f"{_BOOLEAN}|only",
    "merge.conflictstyle": "merge|diff3|zdiff3",
    "core.autocrlf": f"{_BOOLEAN}|input",
    "color.ui": f"{_BOOLEAN}|auto|always|never",
    **dict.fromkeys(("push.autosetupremote", "rebase.autosquash", "rebase.autostash"), _BOOLEAN),
    **dict.fromkeys(("rerere.enabled", "core.filemode", "core.quotepath"), _BOOLEAN),
    "submodule.*.active": _BOOLEAN,
}
# What `git init` writes. Each repository has its own.
_FORMAT = (
    r"core\.(repositoryformatversion|bare|logallrefupdates|worktree|ignorecase|symlinks)"
    r"|core\.precomposeunicode|extensions\.(objectformat|refstorage|worktreeconfig)"
    r"|lfs\.repositoryformatversion|submodule\.active"
)


def split_setting(entry: str) -> tuple[str, str]:
    """The key and value in one entry of `git config -z --list`."""
    key, has_value, value = entry.partition("\n")
    return key, value if has_value else "true"


class Listed(NamedTuple):
    scope: str
    file: str
    setting: tuple[str, str]

    @property
    def is_outer(self) -> bool:
        return self.scope in ("system", "global")


def parse_listing(output: str) -> list[Listed]:
    """What git prints for `LISTING`."""
    fields = output.split("\0")
    rows = zip(fields[::3], fields[1::3], fields[2::3], strict=False)
    return [
        Listed(scope, at.removeprefix("file:"), split_setting(rest)) for scope, at, rest in rows
    ]


def is_true(value: str) -> bool:
    return value.lower() not in ("", "0", "false", "no", "off")


def generic(key: str) -> str:
    """`key` with `*` in place of its subsection."""
    section, _, rest = key.partition(".")
    _, has_subsection, name = rest.rpartition(".")
    return f"{section}.*.{name}" if has_subsection else key


def is_url(key: str) -> bool:
    return generic(key) == "remote.*.url"


def is_of_a_remote(key: str) -> bool:
    return key.startswith("remote.")


def names_a_remote(key: str) -> bool:
    return generic(key) in ("branch.*.remote", "branch.*.pushremote")


def is_include(key: str) -> bool:
    return key == "include.path" or (key.startswith("includeif.") and key.endswith(".path"))


def origin_key(url_key: str) -> str:
    """The key that lists those of its URLs that a jail added. They have no login there."""
    return _ADDED_BY_JAIL.replace("remote.*", url_key.removesuffix(".url"))


def for_a_jail(settings: Iterable[tuple[str, str]], *, are_local: bool) -> Settings:
    """Less credentials. A repository's own may have sections that other tools have added."""
    passed = []
    for key, value in settings:
        section = key.partition(".")[0]
        is_known = section in _SECTIONS.split() or (are_local and section not in _LOGINS)
        is_hosts = section in ("include", "includeif") or key in _OF_THE_HOST.split()
        if is_hosts or generic(key) in _ORIGINS or not is_known:
            continue
        if re.fullmatch(_COMMAND, key) and re.search(_MAY_HOLD_A_SECRET, value):
            passed.append((key, "!" * (section == "alias") + _WITHHELD))
        elif not re.search(_NAMES_A_LOGIN, key):
            passed.append((key, without_login(value)))
    return passed


def in_place_of(config: Settings) -> Settings:
    """For a copy that covers a repository's own file, and so must also have what git needs."""
    shown = []
    for key, value in (setting for setting in config if "." in setting[0]):
        is_needed = is_include(key) or never_crosses(key) or key in ("core.pager", "core.fsmonitor")
        if is_needed and without_login(key + value) == key + value:
            shown.append((key, value))
        else:
            shown += for_a_jail([(key, value)], are_local=True)
    return shown


def required_filters(settings: Settings) -> Settings:
    """Unless a filter is required, git stores the unfiltered file when it fails to run."""
    keys = {key for key, value in dict(settings).items() if value}
    cleaning = (key for key in keys if generic(key) in ("filter.*.clean", "filter.*.process"))
    added = []
    for driver in sorted({key.rpartition(".")[0] for key in cleaning}):
        added.append((f"{driver}.required", "true"))
        if keys.isdisjoint((f"{driver}.smudge", f"{driver}.process")):
            added.append((f"{driver}.smudge", "cat"))  # A required one needs both.
    return added


def by_key(settings: Iterable[tuple[str, str]]) -> Values:
    values: Values = {}
    for key, value in settings:
        values.setdefault(key, []).append(value)
    return values


def changed(settings: Settings, changes: Changes) -> Settings:
    kept = [(key, value) for key, value in settings if key not in changes]
    return kept + [(key, value) for key in changes for value in changes[key] or ()]


def text(settings: Iterable[tuple[str, str]]) -> str:
    lines = []
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, has_subsection, name = rest.rpartition(".")
        header = f"{section} {_quoted(subsection)}" if has_subsection else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
    return "".join(lines)


def only_in(git_dirs: Iterable[str], file: str) -> Settings:
    """Those that include `file` for these git directories alone."""
    return [(f"includeif.gitdir:{literal(git_dir)}.path", file) for git_dir in git_dirs]


def literal(name: str) -> str:
    """A pattern that matches it. No pattern can hold a line break."""
    return re.sub(r"[^\w./-]", lambda match: "?" if match[0] == "\n" else f"\\{match[0]}", name)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def is_undoable(key: str) -> bool:
    """Whether a jail can change it unreviewed. A submodule outlasts an undo, and needs its own."""
    keys = (*_INERT, "branch.*.remote", "remote.*.url", "remote.*.fetch", _ADDED_BY_JAIL)
    return generic(key) in keys and not key.startswith("submodule.")


def is_format(key: str) -> bool:
    return bool(re.fullmatch(_FORMAT, key))


def never_crosses(key: str) -> bool:
    return is_format(key) or generic(key) in _ORIGINS


def is_inert(key: str, values: list[str] | None) -> bool:
    return generic(key) in _INERT and may_cross(key, values, {}, bool)


def is_inert_in_a_clone(key: str, values: list[str]) -> bool:
    if generic(key) in ("remote.*.fetch", "remote.*.mirror", "branch.*.remote"):
        return all(re.fullmatch(r"[\w.+*/-]+(:refs/[\w.*/-]+)?", value) for value in values)
    if key in ("core.sharedrepository", "receive.denynonfastforwards"):  # From `init --shared`.
        return all(re.fullmatch(f"{_BOOLEAN}|group", value) for value in values)
    if is_url(key):  # A password keeps it from crossing, but runs nothing.
        values = [re.sub(r"^(https?://)[\w.~%:+-]*@", r"\1", value) for value in values]
    return may_cross(key, values, {}, bool)


def may_cross(
    key: str,
    values: list[str] | None,
    host: Mapping[str, list[str]],
    is_jails: Callable[[str], bool],
) -> bool:
    """`host` has what the repository has so far. `is_jails` tells a remote that a jail added."""
    kind, name = generic(key), key.partition(".")[2].rpartition(".")[0]
    if re.search(r"[\x00-\x1f\x7f]", name):
        return False
    remotes = {k[7:-4] for k in host if is_url(k)}
    users = {remote for remote in remotes if not is_jails(remote)}
    allowed = _INERT.get(kind)
    if kind == "branch.*.remote":  # A jail must not send the user's next push to its own remote.
        named = {value for k in host if generic(k) == kind for value in host[k]}
        allowed = "|".join(map(re.escape, {".", *(users or named or remotes), *named}))
    elif kind == "submodule.*.url" and key not in host:
        allowed = f"{_URL}|{_LOCAL_URL}"
    elif kind in ("remote.*.url", "remote.*.fetch") and re.fullmatch(_REMOTE, name):
        if kind == "remote.*.fetch" and (name in remotes or values is None):
            branch = rf"(\*|{_REF})"
            allowed = rf"\+?refs/heads/{branch}:refs/remotes/{re.escape(name)}/{branch}"
        elif name not in users and not (name == "origin" and users):
            allowed = _URL if users else f"{_URL}|{_LOCAL_URL}"
        if values is None and name in users:
            return False
    if values is None:
        return allowed is not None or key.startswith("branch.")
    return allowed is not None and all(re.fullmatch(allowed, value) for value in values)
