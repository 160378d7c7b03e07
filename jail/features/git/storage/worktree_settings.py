"""The settings and sparse patterns that one worktree has for itself.

A jail gets the host's. What a command changes waits for review. A sparse checkout needs that since,
by its patterns, the host's git would remove any tracked file, a held one too. Meanwhile later jails
keep that choice, as they keep the files that it has added or removed.
"""

import contextlib
import os
import shlex

from jail.features.git.storage import layout, own_includes, planted_includes, settings
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.config_exchange import Config
from jail.features.git.storage.merging import Ways, mark
from jail.features.git.storage.running import GitError, parse_settings
from jail.features.git.storage.settings import Changes, Settings, Values, changed, is_true
from jail.features.git.storage.setup import name_for
from jail.features.git.storage.sparse import (
    EXTENSION,
    MAINS_OWN,
    MOST_BYTES,
    OWN_SETTINGS,
    PATTERNS,
    SWITCHES,
    Sparse,
    configure_worktree,
    shapes_checkout,
)

_NAMES = (OWN_SETTINGS, PATTERNS)


class WorktreeSettings:
    def __init__(self, checkout: Checkout, config: Config) -> None:
        self._checkout, self._config, self._place = checkout, config, checkout.place

    def exchange(self, ways: Ways) -> list[str]:
        """Returns the files whose change has begun to wait."""
        checkout, sides = self._checkout, (self._place.host, self._place.private)
        if "own_settings" not in checkout.past and not any(
            side.stat(name) for side in sides for name in _NAMES
        ):
            return []
        checkout.directories += (f"{side.top}/info" for side in sides if side.stat("info"))
        if ways.inward:
            self._bring_in()
        files = [f"{side.top}/{name}" for side in sides for name in _NAMES]
        shared = (self._config.host, self._config.private)
        marks = mark(files, [values.get(key) for values in shared for key in SWITCHES], ways)
        if checkout.work_tree is None or marks == checkout.past.get("settings_mark"):
            return []
        is_new = {OWN_SETTINGS: self._hold_settings(ways), PATTERNS: self._hold_sparse(ways)}
        checkout.remember(settings_mark=marks)
        return [f"{self._place.path}/{name}" for name in is_new if is_new[name]]

    def _hold_settings(self, ways: Ways) -> bool:
        """True if one has begun to wait."""
        before, changes = self.waiting, self._changes()
        may_write = self._place.setup.may_write(f"{self._place.path}/{OWN_SETTINGS}")
        free = {key: changes[key] for key in changes if self._needs_no_review(key, changes[key])}
        if free and ways.outward and may_write:
            self.send_settings(free)
            changes = self._changes()
        hosts = self.host_values
        earlier = self._checkout.past.get("settings_of_ended_jails", {})
        waiting = {key: each for key, each in (earlier | changes).items() if each != hosts.get(key)}
        self._checkout.remember(settings_waiting=waiting)
        return any(before.get(key, ()) != waiting[key] for key in waiting)

    def _hold_sparse(self, ways: Ways) -> bool:
        """True if another choice has begun to wait."""
        before, jails = self._checkout.past.get("sparse_waiting"), self.jails()
        is_waiting = jails.version != self._last_brought_in and jails != self.hosts()
        if is_waiting and ways.outward and (self._is_jails_own() or self._is_granted()):
            self.send(jails)
            is_waiting = False
        self._checkout.remember(
            sparse_waiting=is_waiting and jails.version,
            sparse_way_back=is_waiting and self._way_back(),
        )
        return is_waiting and jails.version != before

    def _way_back(self) -> str:
        """`reapply` removes only the files whose times are in the index."""
        git = shlex.join(["git", "-C", self._checkout.work_tree or ""])
        if self.hosts().switches:
            return f"{git} update-index -q --refresh; {git} sparse-checkout reapply"
        return f"{git} sparse-checkout disable"

    @property
    def waiting(self) -> Changes:
        """What a jail has set, other than the sparse checkout, and the host has not got."""
        changes: Changes = self._checkout.past.get("settings_waiting", {})
        return changes

    @property
    def host_values(self) -> Values:
        return settings.by_key(self._hosts_own)

    def _changes(self) -> Changes:
        """A file that is gone or broken has none, since `git config` never leaves one so."""
        host, own = self.host_values, self._read_private()
        jail = host if own is None else settings.by_key(own)
        keys = (key for key in {**host, **jail} if not shapes_checkout(key))
        return {key: jail.get(key) for key in keys if jail.get(key) != host.get(key)}

    @property
    def _last_brought_in(self) -> str:
        return str(self._checkout.past.get("sparse", Sparse().version))

    def _bring_in(self) -> None:
        checkout, files = self._checkout, [f"{self._place.path}/{name}" for name in _NAMES]
        files += checkout.past.get("included", ())
        trust = planted_includes.trust_marks(self._place.setup, checkout.past.get("included", ()))
        now = mark(files, self._config.facts.get("digest"), trust)
        if now == checkout.past.get("own_settings_mark"):
            return
        own, before, changes = self._hosts_own, checkout.past.get("versions", {}), self._changes()
        has_jails_choice = self.jails().version != self._last_brought_in
        order = checkout.past.get("order", [])
        self._note_hosts()
        written = {name for name in _NAMES if before.get(name) != checkout.past["versions"][name]}
        # Even by choosing as before, the user takes back a command's choice.
        is_about_switches = _less_switches(own) == _less_switches(self._hosts_own)
        has_chosen = PATTERNS in written or (OWN_SETTINGS in written and is_about_switches)
        if has_chosen or own != self._hosts_own or order != checkout.past["order"]:
            then, hosts = settings.by_key(own), self.host_values
            kept = {key: changes[key] for key in changes if then.get(key) == hosts.get(key)}
            self._write_private(kept, keep_sparse=has_jails_choice and not has_chosen)
        checkout.remember(own_settings_mark=now)

    def _note_hosts(self) -> None:
        found = {name: self._place.host.version(name) for name in _NAMES}
        versions = {name: found[name] and name_for(found[name]) for name in found}
        own = self._read_host()
        sparse = self._sparse(self._config.host, own, self._hosts_patterns())
        self._checkout.remember(own_settings=own, sparse=sparse.version, versions=versions)

    def _read_host(self) -> Settings:
        place, git = self._place, self._checkout.git[HOST_SIDE]
        rows = [row for row in git.settings() if row.scope == "worktree"]
        includes = own_includes.OwnIncludes(place.setup, git, rows)
        own = settings.for_a_jail(includes.own, are_local=True)
        files = (f"{place.path}/{OWN_SETTINGS}", f"{layout.common_dir_of(place.path)}/config")
        is_hidden = any(file in place.setup.hidden for file in files)
        groups = own_includes.NONE if is_hidden else includes.to_store(after=[])
        self._checkout.remember(included=includes.files, **groups)
        if is_hidden:
            return [setting for setting in own if shapes_checkout(setting[0])]
        return own + settings.required_filters(own)

    def _read_private(self) -> Settings | None:
        if (content := self._place.private.read(OWN_SETTINGS, MOST_BYTES)) is None:
            return None
        if content == os.fsencode(settings.text(self._hosts_own)):
            return self._hosts_own
        with contextlib.suppress(GitError):
            return own_includes.without_includes(parse_settings(self._place.setup, content))
        return None

    @property
    def _hosts_own(self) -> Settings:
        return [(key, value) for key, value in self._checkout.past.get("own_settings", ())]

    def _hosts_patterns(self) -> bytes | None:
        is_hidden = f"{self._place.path}/{PATTERNS}" in self._place.setup.hidden
        return None if is_hidden else self._place.host.read(PATTERNS, MOST_BYTES)

    def _sparse(self, shared: Values, own: Settings, patterns: bytes | None) -> Sparse:
        values = dict(self._place.setup.everywhere) | {key: shared[key][-1] for key in shared}
        return Sparse.of(values | dict(own), patterns)

    def hosts(self) -> Sparse:
        return self._sparse(self._config.host, self._hosts_own, self._hosts_patterns())

    def jails(self) -> Sparse:
        patterns = self._place.private.read(PATTERNS, MOST_BYTES)
        return self._sparse(self._config.private, self._read_private() or [], patterns)

    def _needs_no_review(self, key: str, values: list[str] | None) -> bool:
        """`git worktree add` copies the user's own settings into the new worktree."""
        return self._is_granted() or (self._is_jails_own() and settings.is_inert(key, values))

    def _is_jails_own(self) -> bool:
        """A jail's own clone or worktree has no file of the user's, unless it is the workspace."""
        given, checkout = self._place.setup, self._checkout
        is_jails = checkout.past.get("is_jails") and checkout.work_tree != given.workspace
        has_extension = is_true(self._config.host.get(EXTENSION, [""])[-1])
        return bool(is_jails and (self._config.facts.get("is_jails") or has_extension))

    def _is_granted(self) -> bool:
        shared = f"{layout.common_dir_of(self._place.path)}/config"
        return bool(self._place.setup.writable.get(shared))

    def reset(self, *, keep_for_review: bool) -> None:
        """The next jail has the host's settings, whatever a command has made of them."""
        self._write_private({}, keep_sparse=keep_for_review)
        if self.waiting:
            kept = self.waiting if keep_for_review else {}
            self._checkout.remember(settings_waiting=kept, settings_of_ended_jails=kept)

    def _write_private(self, changes: Changes, *, keep_sparse: bool) -> None:
        """The host's settings, with these changes."""
        private, own = self._place.private, changed(self._hosts_own, changes)
        if self._checkout.is_main and EXTENSION in self._config.private:  # Git has moved these.
            moved = self._config.host.keys() - self._config.private.keys()
            own = [(key, self._config.host[key][-1]) for key in MAINS_OWN if key in moved] + own
        files = {}
        if keep_sparse and self._checkout.work_tree and (jails := self.jails()) != self.hosts():
            own = _less_switches(own) + jails.settings
        else:
            files[PATTERNS] = self._hosts_patterns()
        file = f"{self._place.path}/{OWN_SETTINGS}"
        own = own_includes.with_includes(own, file, self._checkout.past)
        files[OWN_SETTINGS] = os.fsencode(settings.text(own)) or None
        for name, content in files.items():
            if content is None:
                if private.stat(name):
                    private.remove(name)
            elif content != private.read(name, MOST_BYTES):
                private.write(name, content)

    def send(self, sparse: Sparse) -> None:
        sparse.give_to_host(self._place)
        self._note_sent({})

    def send_settings(self, changes: Changes) -> None:
        configure_worktree(self._place, {key: values or () for key, values in changes.items()})
        self._note_sent(changes)
        for kind in ("settings_waiting", "settings_of_ended_jails"):
            rest = {k: v for k, v in self._checkout.past.get(kind, {}).items() if k not in changes}
            self._checkout.remember(**{kind: rest})

    def _note_sent(self, sent: Changes) -> None:
        """The host may have changed others meanwhile, which must not pass for a jail's changes."""
        unsent = {key: values for key, values in self._changes().items() if key not in sent}
        own, has_jails_choice = self._hosts_own, self.jails().version != self._last_brought_in
        self._note_hosts()
        if sent or _less_switches(own) != _less_switches(self._hosts_own):
            self._write_private(unsent, keep_sparse=has_jails_choice)


def _less_switches(own: Settings) -> Settings:
    return [setting for setting in own if setting[0] not in SWITCHES]
