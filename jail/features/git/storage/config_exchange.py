"""A private repository's config: the host's settings flow in, and a few inert ones out."""

import contextlib
import os
import re
from collections.abc import Callable, Container
from typing import Any

from jail.features.git.storage import (
    hiding,
    layout,
    notes,
    own_includes,
    planted,
    planted_includes,
    refs,
    settings,
    setup,
    sparse,
    url_logins,
)
from jail.features.git.storage.layout import Place
from jail.features.git.storage.merging import Merge, Ways, mark
from jail.features.git.storage.running import Git, GitError, configure, parse_settings
from jail.features.git.storage.settings import Changes, Settings, Values
from jail.linux import atomic
from jail.plan.host import Host
from jail.policy.git_logins import without_login

_MOST_BYTES = 1 << 20
_FORMATS = {
    "extensions.objectformat": ("sha1", "sha256"),
    "extensions.refstorage": ("files", "reftable"),
}


class Config:
    def __init__(
        self, place: Place, work_tree: str | None, tell: Callable[[str], None], added: set[str]
    ) -> None:
        """`added` has the keys that have crossed since this jail opened."""
        self._added = added
        self._place, self._tell, self._record = place, tell, f"{place.records}/settings.json"
        self._git = Git(
            place.setup, work_tree or place.path, {"GIT_DIR": place.path, "GIT_WORK_TREE": "."}
        )
        self.trusted = f"{place.records}/config"  # For our own confined git.
        self.facts: dict[str, Any] = setup.load(self._record)
        self.has_host_changed = self.has_new_waiting = False
        self.sent: list[str] = []  # The keys that have crossed, for the audit log.

    @property
    def host(self) -> Values:
        """As of the last exchange."""
        values: Values = self.facts.get("past", [{}])[0]
        return values

    @property
    def private(self) -> Values:
        values: Values = self.facts.get("past", [{}, {}])[1]
        return values | {key: each for key, each in self.facts.get("waiting", {}).items() if each}

    @property
    def conditions_met_unseen(self) -> list[str]:
        """As of the last exchange. See `plan.url_includes`."""
        conditions: list[str] = self.facts.get("unseen", [])
        return conditions

    @property
    def groups(self) -> list[own_includes.Group]:
        """The settings of the files that it includes."""
        groups, needing = own_includes.stored_groups(self.facts), self.facts.get("stand_ins", ())
        return [(each, url_logins.with_stand_ins(passed, needing)) for each, passed in groups]

    @property
    def included(self) -> list[str]:
        files: list[str] = self.facts.get("included", [])
        return files

    def _remember(self, **facts: Any) -> None:
        self.facts |= facts
        setup.save(self._record, self.facts)

    def begin(self, *, is_jails: bool = False) -> None:
        """With `is_jails`, the private side has its config already."""
        self.facts = {}
        host = self._read_host()
        if is_jails:
            self._write_trusted(private := self._read_private())
            # What only the host has, as from a template, is new. No command has removed it.
            host = [s for s in host if s[0] in dict(private) or settings.is_format(s[0])]
        else:
            self._write_private(host)
        self._remember(past=[settings.by_key(host)] * 2, is_jails=is_jails)

    def _read_host(self) -> Settings:
        """The repository's own, after those of the user's that hold for it but not in the jail."""
        shown = hiding.shown_settings(self._place.setup, listed := self._git.settings())
        rows = [row for row in listed if row.scope == "local"]
        includes = own_includes.OwnIncludes(self._place.setup, self._git, rows)
        local = includes.own
        passed = settings.for_a_jail(
            (row.setting for row in shown if row.is_outer), are_local=False
        )
        in_jail = self._place.setup.passed
        special = [setting for setting in passed if [*setting] not in in_jail]
        self.facts |= {"included": includes.files, **includes.to_store(after=special)}
        keys = dict.fromkeys([*(row.setting[0] for row in listed), *dict(includes.unfiltered)])
        self.facts["programs"] = [key for key in keys if key.startswith(("filter.", "hook."))]
        digest = setup.name_for([(row.scope, row.setting) for row in listed])
        self.has_host_changed |= self.facts.get("digest", digest) != digest
        self.facts["digest"] = digest
        self.facts["origins"] = _origins(settings.by_key(local))
        self.facts["sha256"] = ("extensions.objectformat", "sha256") in local
        if f"{self._place.path}/config" in self._place.setup.hidden:
            local = [setting for setting in local if settings.is_format(setting[0])]
            self.facts |= own_includes.NONE
        own = [*special, *settings.for_a_jail(local, are_local=True)]
        outer = {*filter(settings.is_url, keys)} - dict([*own, *includes.unfiltered]).keys()
        self.facts["outer_urls"] = sorted(outer)
        self.facts["destinations"] = _destinations(includes.unfiltered, but=dict(own))
        conditions = self._place.setup.url_conditions
        self.facts["stand_ins"] = stand_ins = url_logins.needing_stand_in(shown, conditions)
        seen = url_logins.with_stand_ins([*passed, *own], stand_ins)
        self.facts["unseen"] = url_logins.met_unseen([r.setting for r in listed], seen, conditions)
        return [("core.repositoryformatversion", "1"), *own, *settings.required_filters(own)]

    def _read_private(self) -> Settings:
        return own_includes.without_includes(self._read_with_includes())

    def _read_with_includes(self) -> Settings:
        """One that git cannot read is put back as it last was."""
        with contextlib.suppress(GitError):
            if (content := self._place.private.read("config", _MOST_BYTES)) is not None:
                return url_logins.without_stand_ins(parse_settings(self._place.setup, content))
        last: Values = self.facts.get("past", [{}, {}])[1]
        self._write_private(restored := [(key, value) for key in last for value in last[key]])
        return restored

    def _write_private(self, values: Settings) -> None:
        written = url_logins.with_stand_ins(values, self.facts.get("stand_ins", ()))
        written = own_includes.with_includes(written, f"{self._place.path}/config", self.facts)
        self._place.private.write("config", os.fsencode(settings.text(written)))
        self._write_trusted(values)

    def _write_trusted(self, values: Settings) -> None:
        """It has the repository's format, and nothing else of it."""
        formats = [(key, value) for key, value in values if value in _FORMATS.get(key, ())]
        trusted = [("core.repositoryformatversion", "1"), ("core.bare", "false"), *formats]
        atomic.write(self.trusted, settings.text(trusted).encode())
        os.chmod(self.trusted, 0o644)

    def follow_hash_function(self) -> None:
        """For a host's side that is still empty. `git clone` learns of SHA-256 from its server."""
        if self.facts.get("sha256") or self._place.host.stat("index"):
            return
        if b"sha256" not in (self._place.private.read("config", _MOST_BYTES) or b""):
            return
        private = self._read_private()
        if ("extensions.objectformat", "sha256") in private and not self._git("for-each-ref"):
            self._git("config", "--local", "core.repositoryformatversion", "1")
            self._git("config", "--local", "extensions.objectformat", "sha256")
            self._write_trusted(private)

    def exchange(self, ways: Ways, *, but_for_remotes: bool = False) -> None:
        place = self._place
        files = [f"{place.path}/config", f"{place.path}/config.worktree", *self.included]
        trust = planted_includes.trust_marks(place.setup, self.included)
        planned = place.setup.passed, place.setup.url_conditions, trust
        marks = [mark(files, *planned, ways), mark([f"{place.private.top}/config"])]
        if marks == self.facts.get("marks"):
            return
        layout.give_one_name(place.host, "config")
        then, written = self.facts["past"], self._read_with_includes()
        jail = own_includes.without_includes(written)
        stand_ins, host = self.facts.get("stand_ins", []), settings.by_key(self._read_host())
        merge = Merge(then[0], host, then[1], settings.by_key(jail), ways)
        now, tracking = dict(host), self._tracking_that_stays(merge)
        # A remote comes before its branches, and goes after them.
        for key in sorted(merge.outward, key=lambda k: k.endswith(".url") != (k in merge.jail)):
            is_kept_back = key in tracking or (but_for_remotes and settings.is_of_a_remote(key))
            if not is_kept_back and self.may_cross(key, merge.outward[key], now):
                self.send({key: merge.outward[key]})
                merge.note_sent(key, merge.outward[key])
                now = dict(merge.host_next)
        taken = (*merge.inward, *(merge.clashes if ways.inward else ()))
        inward = {key: host.get(key) for key in taken if key != "core.repositoryformatversion"}
        has_includes = own_includes.are_in_place(written, files[0], self.facts)
        if inward or stand_ins != self.facts["stand_ins"] or not has_includes:
            self._write_private(settings.changed(jail, inward))
            for key, values in inward.items():
                merge.note_received(key, values)
        waiting = {
            key: merge.jail.get(key)
            for key in {**now, **merge.jail}
            if merge.jail.get(key) not in (now.get(key), merge.host_next.get(key))
            and key not in inward
            and not settings.never_crosses(key)
        }
        self.has_new_waiting = any(self.waiting.get(key, ()) != waiting[key] for key in waiting)
        dropped = {k: v for k, v in self.facts.get("dropped", {}).items() if now.get(k) != v}
        past = [merge.host_next, merge.jail_next]
        self._remember(marks=marks, past=past, waiting=waiting, dropped=dropped)

    def _tracking_that_stays(self, merge: Merge[str, list[str]]) -> set[str]:
        """`git remote remove` also unsets what the branches track. That waits with the remote."""
        host = dict(merge.host)
        removed = (key for key in host if settings.is_url(key) and key not in merge.jail)
        staying = {key[7:-4] for key in removed if not self.may_cross(key, None, host)}
        unset = {key for key in merge.outward if merge.outward[key] is None}
        naming = {k for k in unset if settings.names_a_remote(k) and host[k][-1] in staying}
        return naming | (unset & {re.sub(r"\.remote$", ".merge", key) for key in naming})

    def may_cross(self, key: str, values: list[str] | None, host: Values) -> bool:
        def is_jails(remote: str) -> bool:
            url, origins = f"remote.{remote}.url", self.facts.get("origins", {})
            return all(notes.is_jails_url(Host(), file, origins, url, each) for each in host[url])

        given, file = self._place.setup, f"{self._place.path}/config"
        if file in given.writable or not given.may_write(file):  # The profile names it.
            return given.may_write(file) and (
                key == sparse.EXTENSION or not settings.never_crosses(key)
            )
        if key in self.facts.get("outer_urls", ()):  # A push would go to both.
            return False
        host = self.facts.get("destinations", {}) | host
        if settings.is_url(key) and key in host and key not in self._added:
            return False  # The user may have been pushing there since an earlier jail added it.
        return settings.may_cross(key, values, host, is_jails)

    def send(self, changes: Changes) -> None:
        hosts, dropped = self._hosts_remotes(changes)
        for key, values in changes.items():
            if key == sparse.EXTENSION and values and settings.is_true(values[-1]):
                sparse.turn_extension_on(self._place)
            if settings.is_url(key):
                self._send_urls(key, values or [], hosts, dropped)
            else:
                self._configure(key, values or [])
            self.sent.append(key)
            self._added.add(key)
            if values and not settings.for_a_jail([(key, values[0])], are_local=True):
                # No later reading of the host's settings will have it.
                self._remember(applied=self.facts.get("applied", {}) | {key: values})
        for key in filter(changes.__contains__, dropped):
            self._pass_on(key, hosts)

    def _configure(self, key: str, values: list[str]) -> None:
        notes.remember_setting(self._place.setup.state_dir, self._place.path, key, values)
        configure(self._place.setup, f"{self._place.path}/config", key, values)

    def _hosts_remotes(self, changes: Changes) -> tuple[Values, list[str]]:
        """The host's own settings, and the keys of its URLs that the jail no longer has."""
        if not any(map(settings.is_url, changes)):
            return {}, []
        hosts = settings.by_key(row.setting for row in self._git.settings() if row.scope == "local")
        self.facts["origins"] = _origins(hosts)
        jails = settings.by_key(self._read_private()) | changes
        return hosts, [key for key in hosts if settings.is_url(key) and not jails.get(key)]

    def _users_urls(self, key: str, hosts: Values) -> set[str]:
        urls = notes.users_urls(Host(), f"{self._place.path}/config", hosts, key)
        return {*map(without_login, urls)}

    def _send_urls(self, key: str, urls: list[str], hosts: Values, dropped: list[str]) -> None:
        """One that the host has under this name, or under a former one, keeps its login."""
        whole = {without_login(url): url for each in (*dropped, key) for url in hosts.get(each, ())}
        added = sorted({*map(without_login, urls)} - self._users_urls(key, hosts))
        if not self.facts.get("is_jails") or "marks" in self.facts:  # Not for a new clone.
            for url in urls:
                self._tell(f"a command added the remote {key[7:-4]} at {url} to {self._place.path}")
        # At no moment does the host have a jail's URL that is not marked.
        origin = settings.origin_key(key)
        self._mark(origin, sorted({*hosts.get(origin, ()), *added}))
        self._configure(key, [whole.get(url, url) for url in urls])
        self._mark(origin, added)
        if not urls:
            self._delete_tracking_refs(key, hosts)

    def _delete_tracking_refs(self, removed: str, hosts: Values) -> None:
        """As `git remote remove` does. The jail's deletions waited with the remote."""
        git = planted.git_to_write(self._place.setup, self._place.path, "/")
        git.disarm(self.facts.get("programs", ()))
        before, own = refs.read(git, shared=True), _tracking_prefix(removed)
        others = [_tracking_prefix(key) for key in hosts if settings.is_url(key)]
        inner = tuple(each for each in others if each.startswith(own) and each != own)
        gone = [name for name in before if name.startswith(own) and not name.startswith(inner)]
        for _, error in refs.change(git, before, dict.fromkeys(gone), "jail: remote removed"):
            self._tell(f"a ref of the remote {removed[7:-4]} stays: {error}")

    def is_of_a_removed_remote(self, ref: str) -> bool:
        """Whether it is a tracking ref of a remote whose removal waits for review."""
        waiting = self.facts.get("waiting", {})
        removed = (key for key in waiting if settings.is_url(key) and not waiting[key])
        return ref.startswith(tuple(map(_tracking_prefix, removed)))

    def _pass_on(self, removed: str, hosts: Values) -> None:
        """A remote of the user's is gone. Another with its URL is that one under a new name."""
        users = self._users_urls(removed, hosts)
        for origin, urls in self.facts.get("origins", {}).items():
            self._mark(origin, [url for url in urls if url not in users])

    def _mark(self, origin: str, urls: list[str]) -> None:
        if urls != (origins := self.facts.get("origins", {})).get(origin, []):
            self._configure(origin, urls)
            self._remember(origins=origins | {origin: urls})

    @property
    def waiting(self) -> Changes:
        """What the jail has set, and the host has not got."""
        changes: Changes = self.facts.get("dropped", {}) | self.facts.get("waiting", {})
        applied = self.facts.get("applied", {}).items()
        return {key: values for key, values in changes.items() if (key, values) not in applied}

    def reset(self, *, keep_for_review: bool) -> None:
        """The next jail has the host's settings."""
        kept = self.waiting if keep_for_review else {}
        if own := self.facts.get("waiting"):
            hosts: Changes = {key: self.host.get(key) for key in own}
            self._write_private(settings.changed(self._read_private(), hosts))
            self.facts["past"] = [self.host, settings.by_key(self._read_private())]
        if own or kept != self.facts.get("dropped", {}):
            self._remember(waiting={}, dropped=kept)


def _tracking_prefix(url_key: str) -> str:
    return f"refs/remotes/{url_key[7:-4]}/"


def _destinations(local: Settings, but: Container[str]) -> Values:
    """The user's choices of where to push and fetch, in included or hidden files."""
    kinds = ("remote.*.url", "submodule.*.url", "branch.*.remote")
    chosen = (each for each in local if settings.generic(each[0]) in kinds and each[0] not in but)
    return settings.by_key((key, without_login(value)) for key, value in chosen)


def _origins(values: Values) -> Values:
    keys = map(settings.origin_key, filter(settings.is_url, values))
    return {key: values[key] for key in keys if key in values}
