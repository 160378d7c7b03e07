"""The user's git settings, passed on as the jail's system configuration.

A commit in the jail is the one that the host would make. Otherwise git fails, and says why.
"""

import os
import re

from jail.features.git.plan import asking, config_files, ignore_file, linked, signing
from jail.features.git.plan.config_files import Reader, Setting
from jail.features.git.plan.ignore_file import Ignored
from jail.features.git.plan.planning import Everywhere
from jail.features.git.plan.signing import Reach
from jail.features.git.storage import layout, settings
from jail.features.git.storage.needed_files import (
    ABSOLUTE,
    FILES,
    HOOKS,
    HOOKS_PATH,
    REFUSALS,
    Needed,
    NeededEverywhere,
    home_of_hooks,
)
from jail.features.git.storage.settings import Settings
from jail.features.network.plan.logins import GitRemotes
from jail.plan import environment
from jail.plan.draft import Draft
from jail.plan.host import Resolved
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
# Each setting's default in the user's configuration directory, and its copy in the jail.
_FILES = {
    "core.excludesfile": ("git/ignore", "/etc/gitignore"),
    "core.attributesfile": ("git/attributes", "/etc/gitattributes.global"),
    "commit.template": (None, "/etc/gitmessage"),
}
# Forges take any name with a token. One that the URL or the settings give comes in on stdin.
_HELPER = (
    "!f() {{ user=x-access-token; while read -r line; do case $line in username=*) "
    'user=${{line#*=}};; esac; done; printf "username=%s\\npassword={}\\n" "$user"; }}; f'
)
# A file with such a name is no secret, so even a setting that a jail wrote may name it.
_HARMLESS_NAME = r"(?i).*/[^/]*(ignore|exclude|attributes)[^/]*"


class CommitPlanner(Planner):
    def add_defaults(self) -> None:
        draft = self.draft
        self._reader = draft.facts[Reader]
        if zone := _zone_file(draft):  # A commit records its author's offset, and TZ stays out.
            draft.rules[:] = [rule for rule in draft.rules if rule.path != "/etc/localtime"]
            draft.links["/etc/localtime"] = zone
        self._outer, self._local = self._read()
        self._effective = {s.key: s for s in (*self._outer, *self._local)}
        urls = (s.value for s in self._local if re.fullmatch(r"remote\..*\.(push)?url", s.key))
        draft.facts.add(GitRemotes(urls))
        self._global = {setting.key: setting for setting in self._outer}
        draft.facts.add(NeededEverywhere())
        if draft.other_root is None:
            self._offer_named()

    def _offer_named(self) -> None:
        """Only what looks like its kind. Otherwise a setting could grant any file."""
        own = {
            setting.key: setting for setting in self._local if self.draft.profile.has_host_workspace
        }
        outer = self._global.get(HOOKS_PATH)
        for setting in (outer if outer and self._is_users(outer) else None, own.get(HOOKS_PATH)):
            if setting and (hooks := self._hooks_in(setting)):
                directory = self._reader.path(setting.value, self.draft.workspace)
                files = (f"{directory}/{name}" for name in hooks)
                for path in (home_of_hooks(directory), *files):
                    self._offer(path, "your git hooks")
        for setting in filter(None, map(own.get, FILES)):
            if (
                re.fullmatch(_HARMLESS_NAME, (file := self._named_by(setting)).path)
                and file.is_file
            ):
                self._offer(self._reader.path(setting.value, self.draft.workspace), setting.key)

    def _offer(self, path: str, why: str) -> None:
        found, rules = self.draft.host.resolve(path), self.draft.rules_in_place
        if found.links or not any(r.from_host and within(found.path, r.path) for r in rules):
            self.draft.offer(path, why)

    def _hooks_in(self, setting: Setting) -> dict[str, Resolved]:
        directory = self._reader.path(setting.value, self.draft.workspace)
        found = {name: self.draft.host.resolve(f"{directory}/{name}") for name in HOOKS}
        return {name: each for name, each in found.items() if each.is_program}

    def _is_users(self, setting: Setting) -> bool:
        """A setting that a jail wrote could name any secret."""
        return not setting.file or self.draft.is_trusted(self.draft.host.resolve(setting.file))

    def _named_by(self, setting: Setting) -> Resolved:
        return self.draft.host.resolve(self._reader.path(setting.value, self.draft.workspace))

    def _read(self) -> tuple[list[Setting], list[Setting]]:
        """The user's settings, and the repository's. Git itself judges each `includeIf`."""
        draft, reader, host = self.draft, self._reader, self.draft.host
        is_wanted = "git" in draft.profile.settings
        files = config_files.outer_files(host, reader.program) if is_wanted else []
        git_dir = linked.git_dir_of(draft, draft.workspace)
        own = [f"{layout.common_dir_of(git_dir.path)}/config"] if git_dir else []
        reader.load(files + own)
        outer, local = reader.settings(files), reader.settings(own)
        if conditions := [setting.key for setting in outer if setting.is_conditional_include]:
            if git_dir and any(key.startswith("includeif.onbranch:") for key in conditions):
                host.read(f"{git_dir.path}/HEAD", 1)  # So that the plan goes stale with the branch.
            outer = self._judged()
        return outer + config_files.from_variables(host) * is_wanted, local

    def _judged(self) -> list[Setting]:
        draft, arguments = self.draft, ["config", "--list", "-z", "--show-scope", "--show-origin"]
        here = draft.host.variable("PWD") or ""  # Git also matches the path by which the user came.
        env = (
            {"PWD": here}
            if here.startswith("/") and draft.host.resolve(here).path == draft.workspace
            else {}
        )
        listed = asking.ask(draft, self._reader, draft.workspace, arguments, env)
        if listed is None:
            answer = self._reader.ask(
                arguments, asking.environment(draft) | {"GIT_DIR": "/dev/null"}
            )
            listed = os.fsdecode(answer.output) if answer else ""
        fields = listed.split("\0")
        rows = zip(fields[::3], fields[1::3], fields[2::3], strict=False)
        outer = ((origin, entry) for scope, origin, entry in rows if scope in ("system", "global"))
        return [
            Setting(*settings.split_setting(entry), origin.removeprefix("file:"))
            for origin, entry in outer
        ]

    def add_files(self) -> None:
        draft = self.draft
        at = draft.cwd if draft.profile.has_host_workspace else draft.workspace
        self._reach = reach = Reach(draft.settled, draft.workspace, at, environment.granted(draft))
        passed = settings.for_a_jail((setting[:2] for setting in self._outer), are_local=False)
        draft.facts.add(Everywhere(map(list, passed)))
        passed += (*self._identity(), *self._files(), *settings.required_filters(passed))
        passed += signing.decide(draft, self._reader, reach, self._effective, self._local)
        passed += (*self._hook_settings(), *self._logins(), *settings.IN_A_JAIL)
        passed += (("include.path", file) for file in (ignore_file.CHOOSER, REFUSALS))
        file = self._add_file("/etc/gitconfig", settings.text(passed))
        if config_files.system_file(self._reader.program) != file:
            draft.variables["GIT_CONFIG_SYSTEM"] = file

    def _add_file(self, path: str, content: str) -> str:
        """Returns its path, which is another if the user has granted the host's /etc."""
        rules = self.draft.settled
        if any(rule and rule.from_host for rule in (decide(rules, path), enclosing(rules, path))):
            path = f"{OWN_FILES}/{os.path.basename(path)}"
        self.draft.files[path] = content
        return path

    def _identity(self) -> Settings:
        host = self.draft.host
        named = [(key, value) for name, key in _IDENTITY.items() if (value := host.variable(name))]
        if (email := host.variable("EMAIL")) and "user.email" not in self._effective:
            named.append(("user.email", email))
        return named

    def _logins(self) -> Settings:
        """Git logs in to a credential's host with the placeholder, which the proxy replaces."""
        return [
            (f"credential.https://{host.removesuffix(':443').removesuffix(':*')}.helper", helper)
            for credential in self.draft.profile.credentials
            for helper in [_HELPER.format(credential.placeholder)]
            for host in credential.hosts
        ]

    def _files(self) -> Settings:
        """Those that settings name. The ignore file also gets jail's mount points."""
        draft, host, passed = self.draft, self.draft.host, []
        for key, (default, copy) in _FILES.items():
            setting = self._global.get(key) or Setting(
                key, f"{host.config_home}/{default}" if default else "", ""
            )
            file = self._named_by(setting)
            is_seen = file.is_file and self._reach.sees(file.path)
            is_safe = self._is_users(setting) and draft.is_trusted(file)
            is_safe = is_safe or bool(re.fullmatch(_HARMLESS_NAME, file.path))
            content = ""
            if is_seen or (is_safe and not self._reach.hides(file.path)):
                content = os.fsdecode(host.read(file.path, 1 << 20))
            elif key in FILES and file.is_file:
                draft.facts[NeededEverywhere].append(Needed(key, "", file.path, file))
            if key == "core.excludesfile":
                if draft.profile.workspace_mode == "write":
                    content += f"\n{executed.KEEP}/\n/{executed.WORK_TREES}/\n"
                draft.facts.add(self._ignored(content))
            if content:
                passed.append((key, self._add_file(copy, content)))
        return passed

    def _ignored(self, everywhere: str) -> Ignored:
        draft, rules = self.draft, self.draft.settled.values()
        written = (r.origin for r in rules if r.origin and r.access == Access.WRITE and r.is_dir)
        others = (tree for tree in outermost(written) if not within(tree, draft.workspace))
        ignored = Ignored(everywhere, (draft.workspace, *others), hidden=(), git_dirs={})
        hidden = (r.origin for r in (*rules, *draft.absent) if r.origin and not r.visible)
        ignored = ignored._replace(hidden=tuple(filter(ignored.has, hidden)))
        found = ((top, linked.git_dir_of(draft, top)) for top in ignored.by_directory())
        return ignored._replace(git_dirs={top: git_dir.path for top, git_dir in found if git_dir})

    def _hook_settings(self) -> Settings:
        setting = self._global.get(HOOKS_PATH)
        if setting is None or not setting.value.startswith(ABSOLUTE):
            return []
        directory = self._reach.name_of(self._named_by(setting).path)
        for name, found in self._hooks_in(setting).items():
            self.draft.facts[NeededEverywhere].append(
                Needed(name, "", f"{directory}/{name}", found)
            )
        return [(HOOKS_PATH, directory)]


def _zone_file(draft: Draft) -> str | None:
    name = (draft.host.variable("TZ") or "").removeprefix(":")
    if not name:
        return None
    found = draft.host.resolve(os.path.join("/usr/share/zoneinfo", name))
    return found.path if found.is_file and within(found.path, "/usr/share") else None
