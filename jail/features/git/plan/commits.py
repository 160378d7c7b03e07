"""The user's git settings that shape a commit, passed on as the jail's system configuration.

What cannot be passed on becomes a caveat, which the user gets if the jail makes a commit.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jail.features.git.plan import (
    config as git_config,
    hidden as git_hidden,
    scopes as git_scopes,
    settings as git_settings,
    signing as git_signing,
)
from jail.features.git.plan.config import Reader, Setting
from jail.features.git.plan.hidden import Hidden
from jail.features.git.plan.planning import Found
from jail.features.git.plan.scopes import Reach
from jail.plan import environment
from jail.plan.draft import Draft
from jail.plan.plan import Plan
from jail.plan.planner import JailDraft, Planner
from jail.plan.rules import Access, within
from jail.protocol.spec import Spec

# `*` stands for any subsection. None of these runs a program or holds a secret.
_PLAIN = """
user.name user.email user.useconfigonly author.name author.email committer.name committer.email
init.defaultbranch init.defaultobjectformat init.defaultrefformat add.ignoreerrors
core.autocrlf core.eol core.safecrlf core.checkroundtripencoding core.filemode core.symlinks
core.ignorecase core.precomposeunicode core.protecthfs core.protectntfs core.whitespace
core.commentchar core.commentstring core.abbrev core.notesref core.sharedrepository
commit.cleanup commit.status commit.verbose i18n.commitencoding i18n.logoutputencoding
am.keepcr am.threeway am.messageid apply.whitespace apply.ignorewhitespace mailinfo.scissors
mailinfo.quotedcr format.signoff revert.reference rerere.enabled rerere.autoupdate
diff.algorithm diff.renames diff.renamelimit diff.ignoresubmodules submodule.recurse
merge.autostash merge.branchdesc merge.conflictstyle merge.default merge.defaulttoupstream merge.ff
merge.directoryrenames merge.log merge.renamelimit merge.renames merge.renormalize
merge.suppressdest merge.verifysignatures merge.*.name merge.*.recursive
pull.ff pull.rebase pull.autostash pull.octopus pull.twohead branch.*.mergeoptions branch.*.rebase
branch.autosetupmerge branch.autosetuprebase rebase.autosquash rebase.autostash rebase.backend
rebase.forkpoint rebase.missingcommitscheck rebase.rebasemerges rebase.updaterefs
notes.mergestrategy notes.rewritemode notes.rewriteref notes.*.amend notes.*.rebase
trailer.separators trailer.where trailer.ifexists trailer.ifmissing
trailer.*.key trailer.*.where trailer.*.ifexists trailer.*.ifmissing
"""
_COMMANDS = """
filter.*.clean filter.*.smudge filter.*.process merge.*.driver trailer.*.cmd trailer.*.command
lfs.*.clean lfs.*.smudge
"""
_PLAIN_KEYS, _COMMAND_KEYS = {*_PLAIN.split(), "lfs.*.priority"}, set(_COMMANDS.split())
_MAY_HOLD_A_SECRET = r"(?i)://[^/\s]*@|pass(w|in|out|phrase|\b)|secret|token|bearer|key[= ]|\s-k\s"
_WITHHELD = "echo >&2 'jail: this command was not passed on, as it may hold a secret'; false"
_IDENTITY = {
    "GIT_AUTHOR_NAME": "author.name",
    "GIT_AUTHOR_EMAIL": "author.email",
    "GIT_COMMITTER_NAME": "committer.name",
    "GIT_COMMITTER_EMAIL": "committer.email",
}
# Each setting's default in the user's configuration directory, and its copy in the jail.
_FILES = {
    "core.excludesfile": ("git/ignore", "/etc/gitignore"),
    "core.attributesfile": ("git/attributes", "/etc/gitattributes.global"),
    "commit.template": (None, "/etc/gitmessage"),
}
_MAX_FILE = 1 << 16
_COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg", "pre-merge-commit")
# Gives git what the index has for a covered file. A writable one belongs to another repository.
_KEEP_INDEXED = "if test -w %f; then cat; else cat >/dev/null; git cat-file blob :0:%f; fi"


class PlannedCommits(NamedTuple):
    hidden: tuple[Hidden, ...] = ()  # The hidden paths in work trees.
    # How a commit, and a tag, that is made in the jail differs from one made outside.
    commit_caveats: tuple[str, ...] = ()
    tag_caveats: tuple[str, ...] = ()


class CommitPlanner(Planner):
    def add_defaults(self) -> None:
        """A commit records its author's offset, and TZ does not enter the jail."""
        if zone := _zone_file(draft := self.draft):
            draft.rules[:] = [rule for rule in draft.rules if rule.path != "/etc/localtime"]
            draft.links["/etc/localtime"] = zone

    def add_files(self) -> None:
        draft, found = self.draft, self.draft.facts[Found]
        hidden = tuple(git_hidden.find(draft, found, draft.settled))
        at = draft.cwd if draft.profile.has_host_workspace else draft.workspace
        reach = Reach(
            draft.settled, draft.workspace, at, environment.granted(draft), draft.any_program
        )
        planned = _add_settings(draft, found, reach, hidden)
        self._planned = planned if found.can_write else PlannedCommits(hidden)

    def adjust_spec(self, spec: Spec) -> Spec:
        return spec._replace(
            steps=git_hidden.adjusted(spec.steps, self._planned.hidden, self.draft.settled)
        )

    def conclude(self, plan: Plan) -> None:
        plan.facts.add(self._planned)


def _zone_file(draft: Draft) -> str | None:
    name = (draft.host.variable("TZ") or "").removeprefix(":")
    if not name:
        return None
    found = draft.host.resolve(os.path.join("/usr/share/zoneinfo", name))
    return found.path if found.is_file and within(found.path, "/usr/share") else None


def _add_settings(
    draft: JailDraft, found: Found, reach: Reach, hidden: tuple[Hidden, ...]
) -> PlannedCommits:
    scopes = git_scopes.read(draft, found)
    passing = _Passing(draft, found.reader, reach, scopes.outer, scopes.local)
    passing.add_identity()
    passing.add_files()
    passing.add_hooks()
    passing.require_filters()
    passing.keep_indexed(
        [each for each in hidden if each.entries and each.rule.access == Access.BLANK]
    )
    signing = git_signing.decide(draft, found.reader, reach, scopes)
    draft.files["/etc/gitconfig"] = _text([*passing.passed, *signing.settings])
    if git_config.system_file(found.reader.program) != "/etc/gitconfig":
        draft.variables["GIT_CONFIG_SYSTEM"] = "/etc/gitconfig"
    commit = (*scopes.caveats, *passing.caveats, *signing.commit_caveats)
    return PlannedCommits(hidden, commit, signing.tag_caveats)


class _Passing:
    def __init__(
        self,
        draft: Draft,
        reader: Reader,
        reach: Reach,
        outer: list[Setting],
        local: Mapping[str, Setting],
    ) -> None:
        self._draft, self._reader, self._reach, self._local = draft, reader, reach, local
        self._outer = {setting.key: setting for setting in outer}
        self.passed: list[tuple[str, str]] = []
        self.caveats: list[str] = []
        for key, value, _ in outer:
            if git_settings.generic(key) in _PLAIN_KEYS:
                self.passed.append((key, value))
            elif git_settings.generic(key) in _COMMAND_KEYS:
                may_hold_a_secret = re.search(_MAY_HOLD_A_SECRET, value)
                self.passed.append((key, _WITHHELD if may_hold_a_secret else value))
        if "lfs.storage" in self._outer and "lfs.storage" not in local:
            self.caveats.append("any LFS objects are in .git/lfs, not in your lfs.storage")

    def add_identity(self) -> None:
        host, env = self._draft.host, self._reach.env
        if (email := host.variable("EMAIL")) and "user.email" not in self._outer:
            self.passed.append(("user.email", email))
        lacking = [n for n in ("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE") if host.variable(n)]
        for name, key in _IDENTITY.items():
            if value := host.variable(name):
                self.passed.append((key, value))
                if key in self._local:  # That would win over the jail's system configuration.
                    lacking.append(name)
        if host.variable("TZ") not in (None, ":/etc/localtime") and not _zone_file(self._draft):
            lacking.append("TZ")
        for name in lacking:
            if name not in env:
                self.caveats.append(f"it was made without your {name}; add --env {name}")

    def add_files(self) -> None:
        """Copy in the ignore, attributes and template files, unless the jail has them."""
        draft, host = self._draft, self._draft.host
        for key, (default, copy) in _FILES.items():
            setting = self._local.get(key) or self._outer.get(key)
            if setting is None and default:
                setting = Setting(key, f"{host.config_home}/{default}", "")
            if setting is None or not setting.value:
                continue
            file = host.resolve(self._reader.path(setting.value, draft.workspace))
            if not file.is_file:
                continue
            if self._reach.sees(file.path):
                self.passed.append((key, self._reach.name_of(file.path)))
                continue
            content = host.read(file.path, _MAX_FILE + 1) if self._may_copy(setting) else None
            if content is None or len(content) > _MAX_FILE:
                self.caveats.append(f"it was made without your {key}; add --read {file.path}")
            else:
                draft.files[copy] = os.fsdecode(content)
                self.passed.append((key, copy))

    def _may_copy(self, setting: Setting) -> bool:
        """A setting that a jail wrote could name any secret of the user's."""
        draft = self._draft
        file = draft.host.resolve(self._reader.path(setting.value, draft.workspace))
        if setting.key in self._local or self._reach.hides(file.path):
            return False
        is_users = not setting.file or draft.is_trusted(draft.host.resolve(setting.file))
        return is_users and draft.is_trusted(file)

    def add_hooks(self) -> None:
        setting = self._local.get("core.hookspath") or self._outer.get("core.hookspath")
        if setting is None:
            return
        host = self._draft.host
        directory = host.resolve(self._reader.path(setting.value, self._draft.workspace)).path
        is_relative = not setting.value.startswith(("/", "~", "%"))
        # Also if the jail lacks it, or git would run .git/hooks, which it does not outside.
        named = setting.value if is_relative else self._reach.name_of(directory)
        self.passed.append((setting.key, named))
        hooks = [name for name in _COMMIT_HOOKS if host.resolve(f"{directory}/{name}").is_program]
        if hooks and not self._reach.sees(directory):
            self.caveats.append(
                f"your {' and '.join(hooks)} hook did not run; add --read {directory}"
            )

    def require_filters(self) -> None:
        """Unless a filter is required, git stores the unfiltered file when it fails to run."""
        settings = {**self._outer, **self._local}
        keys = {key for key, setting in settings.items() if setting.value}
        cleaning = (
            k for k in keys if git_settings.generic(k) in ("filter.*.clean", "filter.*.process")
        )
        for driver in sorted({key.rpartition(".")[0] for key in cleaning}):
            self.passed.append((f"{driver}.required", "true"))
            if keys.isdisjoint((f"{driver}.smudge", f"{driver}.process")):
                self.passed.append((f"{driver}.smudge", "cat"))  # A required one needs both.

    def keep_indexed(self, blanked: list[Hidden]) -> None:
        """Have `git add` leave a tracked `.env` as the index has it."""
        for each in blanked:
            if each.copy is None:
                self.caveats.append(
                    f"it leaves out any changes of yours to {each.path}, which is hidden; "
                    f"to include them, add --read {each.path}"
                )
        if not blanked or not self._reach.has_shell:
            return
        patterns = (re.sub(r"[^\w./-]", "?", each.name) for each in blanked)
        self._draft.files["/etc/gitattributes"] = "".join(
            f"/{pattern} filter=jail-hidden\n" for pattern in patterns
        )
        driver = {"clean": _KEEP_INDEXED, "smudge": "cat", "required": "true"}
        self.passed += ((f"filter.jail-hidden.{name}", value) for name, value in driver.items())


def _text(settings: Iterable[tuple[str, str]]) -> str:
    lines = []
    for key, value in settings:
        section, _, rest = key.partition(".")
        subsection, has_subsection, name = rest.rpartition(".")
        header = f"{section} {_quoted(subsection)}" if has_subsection else section
        lines.append(f"[{header}]\n\t{name} = {_quoted(value)}\n")
    return "".join(lines)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
