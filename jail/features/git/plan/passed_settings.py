"""The user's git settings, passed on as the jail's system configuration.

A commit in the jail is the one that the host would make. Otherwise git fails, and says why.
"""

import itertools
import os
from collections.abc import Iterable, Iterator

from jail.features.git.plan import config_files, ignore_file, linked, signing, withheld
from jail.features.git.plan.conditions import Conditions, Group
from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.plan.ignore_file import Ignored
from jail.features.git.plan.named_files import NamedFiles
from jail.features.git.plan.planning import Conditional, Everywhere, HiddenSettings
from jail.features.git.plan.signing import Reach, Signing
from jail.features.git.plan.url_includes import UrlInclude, UrlIncludes
from jail.features.git.plan.users_settings import PATHS, UsersSettings
from jail.features.git.storage import settings
from jail.features.git.storage.needed_files import (
    ABSOLUTE,
    FILES,
    HOOKS_PATH,
    REFUSALS,
    Needed,
    NeededEverywhere,
)
from jail.features.git.storage.settings import Settings
from jail.features.network.plan.logins import GitRemotes
from jail.plan import environment
from jail.plan.draft import Draft
from jail.plan.planner import Planner
from jail.plan.rules import Access, decide, enclosing, within
from jail.plan.untrusted import outermost
from jail.policy import executed
from jail.protocol.spec import OWN_FILES

_IDENTITY = {
    "GIT_AUTHOR_NAME": "author.name",
    "GIT_AUTHOR_EMAIL": "author.email",
    "GIT_COMMITTER_NAME": "committer.name",
    "GIT_COMMITTER_EMAIL": "committer.email",
}
# The jail's copy of the file that each of these names.
_COPIES = {
    "core.excludesfile": "/etc/gitignore",
    "core.attributesfile": "/etc/gitattributes.global",
    "commit.template": "/etc/gitmessage",
}
# A name that the URL or the settings give comes in on stdin.
_HELPER = (
    "!f() {{ user={}; while read -r line; do case $line in username=*) "
    'user=${{line#*=}};; esac; done; printf "username=%s\\npassword={}\\n" "$user"; }}; f'
)


class CommitPlanner(Planner):
    def add_defaults(self) -> None:
        draft = self.draft
        self._reader = draft.facts[Reader]
        if zone := _zone_file(draft):  # A commit records its author's offset, and TZ stays out.
            draft.rules[:] = [rule for rule in draft.rules if rule.path != "/etc/localtime"]
            draft.links["/etc/localtime"] = zone
        self._users, self._named = (
            UsersSettings(draft, self._reader),
            NamedFiles(draft, self._reader),
        )
        draft.facts.add(GitRemotes(self._users.remote_urls))
        draft.facts.add(NeededEverywhere())
        if draft.other_root is None:
            self._named.offer(self._users)

    def add_files(self) -> None:
        draft = self.draft
        at = draft.cwd if draft.profile.has_host_workspace else draft.workspace
        self._reach = Reach(draft.settled, draft.workspace, at, environment.granted(draft))
        self._numbers, self._ignore_files = itertools.count(1), list[str]()
        passed = self._users_settings()
        passed += (*self._identity(), *self._logins(), *settings.IN_A_JAIL)
        for group in self._users.withheld:
            passed += self._only_if(group.conditions, withheld.stand_in(draft, group))
        passed.append(("include.path", REFUSALS))
        self._add_facts()
        file = self._add_file("/etc/gitconfig", settings.text(passed))
        if config_files.system_file(self._reader.program) != file:
            draft.variables["GIT_CONFIG_SYSTEM"] = file

    def _users_settings(self) -> Settings:
        """With those by which git fails where it cannot filter or sign."""
        draft = self.draft
        possible = [setting for group in self._users.groups for setting in group.settings]
        self._signing = Signing(draft, self._reader, self._reach, possible, self._users.local)
        email = draft.host.variable("EMAIL")
        passed = [("user.email", email)] if email else []
        own: dict[Conditions, list[Setting]] = {}
        for group in self._users.groups:
            own.setdefault(group.conditions, []).extend(group.settings)
        filters = {each: settings.required_filters(_for_a_jail(own[each])) for each in own}
        named = {s.key for s in possible if s.value and s.key.endswith(".smudge")}
        for each in own:  # A stand-in must give way to a program under another condition.
            passed += self._only_if(each, [s for s in filters[each] if s[0] in named])
        for group in self._users.groups:
            passed += self._only_if(group.conditions, [*self._passed(group)])
        for each in own:
            last = [s for s in filters[each] if s[0] not in named]
            if each and any(setting.key in signing.CHOOSING for setting in own[each]):
                last += self._signing.failing([*own[()], *own[each]])
            passed += self._only_if(each, last)
        passed += self._signing.failing(in_workspace := [*self._users.outer, *self._users.local])
        self._signing.prepare(in_workspace)
        return passed

    def _add_facts(self) -> None:
        """A private repository gets any other setting that the host's git has for it."""
        users = self._users
        conditional = [
            setting
            for group in users.groups
            for setting in (group.settings if group.conditions else ())
            # `needed_files` looks a relative path up in each repository that has it as its own.
            if setting.key not in PATHS or setting.value.startswith(ABSOLUTE)
        ]
        conditional += (setting for group in users.withheld for setting in group.settings)
        self.draft.facts.add(Everywhere(map(list, _for_a_jail(users.outer))))
        self.draft.facts.add(Conditional(map(list, _for_a_jail(conditional))))
        self.draft.facts.add(HiddenSettings(users.hidden))
        self.draft.facts.add(self._ignored())

    def _only_if(self, nested: Conditions, passed: Settings) -> Settings:
        for condition in reversed(nested) if passed else ():
            file = self._add_file(f"/etc/gitconfig.{next(self._numbers)}", settings.text(passed))
            passed = [(f"includeif.{wording}.path", file) for wording in condition.wordings]
            if condition.by_url:
                include = UrlInclude(condition.by_url, file, condition.met_unseen_in)
                passed.append(("include.path", self.draft.facts[UrlIncludes].add(include)))
        return passed

    def _passed(self, group: Group) -> Iterator[tuple[str, str]]:
        """A setting that names a file of the host's gets the jail's name for it."""
        needed: list[Needed] = []
        for setting in group.settings:
            if setting.key in _COPIES:
                yield from self._copy(setting, needed, is_conditional=bool(group.conditions))
            elif setting.key == HOOKS_PATH and setting.value.startswith(ABSOLUTE):
                directory = self._reach.name_of(self._named.by(setting).path)
                hooks = self._named.hooks_in(setting)
                needed += (Needed(name, "", f"{directory}/{name}", hooks[name]) for name in hooks)
                yield HOOKS_PATH, directory
            elif setting.key == signing.KEY:
                yield setting.key, self._signing.name_in_jail(setting)
            else:
                yield from _for_a_jail([setting])
        if needed and group.conditions:
            self.draft.facts[NeededEverywhere][file := f"{REFUSALS}.{next(self._numbers)}"] = needed
            yield "include.path", file
        elif needed:
            self.draft.facts[NeededEverywhere].setdefault(REFUSALS, []).extend(needed)

    def _add_file(self, path: str, content: str) -> str:
        """Returns its path, which is another if the user has granted the host's /etc."""
        rules = self.draft.settled
        if any(rule and rule.from_host for rule in (decide(rules, path), enclosing(rules, path))):
            path = f"{OWN_FILES}/{os.path.basename(path)}"
        self.draft.files[path] = content
        return path

    def _identity(self) -> Settings:
        host = self.draft.host
        return [(key, value) for name, key in _IDENTITY.items() if (value := host.variable(name))]

    def _logins(self) -> Settings:
        """Git logs in to a credential's host with the placeholder, which the proxy replaces."""
        return [
            (f"credential.https://{host.removesuffix(':443').removesuffix(':*')}.helper", helper)
            for credential in self.draft.profile.credentials
            for helper in [_HELPER.format(settings.ANY_USER, credential.placeholder)]
            for host in credential.hosts
        ]

    def _copy(self, setting: Setting, needed: list[Needed], *, is_conditional: bool) -> Settings:
        """Of the file that it names. An ignore file also gets jail's mount points."""
        draft, key, file = self.draft, setting.key, self._named.by(setting)
        is_seen = file.is_file and self._reach.sees(file.path)
        is_safe = self._named.may_copy(setting)
        content, chooser = "", []
        if is_seen or (is_safe and not self._reach.hides(file.path)):
            content = os.fsdecode(draft.host.read(file.path, 1 << 20))
        elif key in FILES and file.is_file:
            needed.append(Needed(key, "", file.path, file))
        if key == "core.excludesfile":
            if draft.profile.workspace_mode == "write":
                content += f"\n{executed.KEEP}/\n/{executed.WORK_TREES}/\n"
            chooser = [("include.path", ignore_file.chooser(len(self._ignore_files)))]
            self._ignore_files.append(content)
        if not content:
            is_default = not setting.file and setting not in self._users.outer
            return [*([] if is_default else [setting[:2]]), *chooser]
        copy = f"{_COPIES[key]}.{next(self._numbers)}" if is_conditional else _COPIES[key]
        return [(key, self._add_file(copy, content)), *chooser]

    def _ignored(self) -> Ignored:
        draft, rules = self.draft, self.draft.settled.values()
        written = (r.origin for r in rules if r.origin and r.access == Access.WRITE and r.is_dir)
        others = (tree for tree in outermost(written) if not within(tree, draft.workspace))
        ignored = Ignored(tuple(self._ignore_files), (draft.workspace, *others), (), git_dirs={})
        hidden = (r.origin for r in (*rules, *draft.absent) if r.origin and not r.visible)
        ignored = ignored._replace(hidden=tuple(filter(ignored.has, hidden)))
        found = ((top, linked.git_dir_of(draft, top)) for top in ignored.by_directory())
        return ignored._replace(git_dirs={top: git_dir.path for top, git_dir in found if git_dir})


def _for_a_jail(outer: Iterable[Setting]) -> Settings:
    return settings.for_a_jail((setting[:2] for setting in outer), are_local=False)


def _zone_file(draft: Draft) -> str | None:
    name = (draft.host.variable("TZ") or "").removeprefix(":")
    if not name:
        return None
    found = draft.host.resolve(os.path.join("/usr/share/zoneinfo", name))
    return found.path if found.is_file and within(found.path, "/usr/share") else None
