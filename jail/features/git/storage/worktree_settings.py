"""The settings and sparse patterns that one worktree has for itself.

The host's flow into a jail, and a jail's wait for review. Of those, the choice of a sparse checkout
lasts in later jails, as the files that it has added or removed do. It needs a review too: by its
patterns, the host's git would remove any tracked file, a held one too.
"""

import contextlib
import os

from jail.features.git.storage import layout, settings
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.config_exchange import Config
from jail.features.git.storage.merging import Ways, mark
from jail.features.git.storage.running import GitError, parse_settings
from jail.features.git.storage.settings import Settings, Values, is_true
from jail.features.git.storage.setup import name_for
from jail.features.git.storage.sparse import (
    EXTENSION,
    MAINS_OWN,
    MOST_BYTES,
    OWN_SETTINGS,
    PATTERNS,
    SWITCHES,
    Sparse,
)

_NAMES = (OWN_SETTINGS, PATTERNS)


class WorktreeSettings:
    def __init__(self, checkout: Checkout, config: Config) -> None:
        self._checkout, self._config, self._place = checkout, config, checkout.place

    def exchange(self, ways: Ways) -> bool:
        """True if a sparse checkout has begun to wait."""
        checkout, sides = self._checkout, (self._place.host, self._place.private)
        if "own_settings" not in checkout.past and not any(
            side.stat(name) for side in sides for name in _NAMES
        ):
            return False
        checkout.directories += (f"{side.top}/info" for side in sides if side.stat("info"))
        if ways.inward:
            self._bring_in()
        files = [f"{side.top}/{name}" for side in sides for name in _NAMES]
        shared = (self._config.host, self._config.private)
        marks = mark(files, [values.get(key) for values in shared for key in SWITCHES], ways)
        if checkout.work_tree is None or marks == checkout.past.get("sparse_mark"):
            return False
        before, jails = checkout.past.get("sparse_waiting"), self.jails()
        is_waiting = jails.version != self._last_brought_in and jails != self.hosts()
        if is_waiting and ways.outward and self._needs_no_review():
            self.send(jails)
            is_waiting = False
        checkout.remember(sparse_mark=marks, sparse_waiting=is_waiting and jails.version)
        return is_waiting and jails.version != before

    @property
    def _last_brought_in(self) -> str:
        return str(self._checkout.past.get("sparse", Sparse().version))

    def _bring_in(self) -> None:
        checkout, files = self._checkout, [f"{self._place.path}/{name}" for name in _NAMES]
        now = mark(files, self._config.facts.get("digest"))
        if now == checkout.past.get("own_settings_mark"):
            return
        own, before = self._hosts_own, checkout.past.get("versions", {})
        has_jails_choice = self.jails().version != self._last_brought_in
        self._note_hosts()
        written = {name for name in _NAMES if before.get(name) != checkout.past["versions"][name]}
        # Even by choosing as before, the user takes back a command's choice.
        is_about_switches = _less_switches(own) == _less_switches(self._hosts_own)
        has_chosen = PATTERNS in written or (OWN_SETTINGS in written and is_about_switches)
        if has_chosen or own != self._hosts_own:
            self.reset(keep_sparse=has_jails_choice and not has_chosen)
        checkout.remember(own_settings_mark=now)

    def _note_hosts(self) -> None:
        found = {name: self._place.host.version(name) for name in _NAMES}
        versions = {name: found[name] and name_for(found[name]) for name in found}
        own = self._read_host()
        sparse = self._sparse(self._config.host, own, self._hosts_patterns())
        self._checkout.remember(own_settings=own, sparse=sparse.version, versions=versions)

    def _read_host(self) -> Settings:
        place, listed = self._place, self._checkout.git[HOST_SIDE].settings()
        own = [row.setting for row in listed if row.scope == "worktree"]
        own = settings.for_a_jail(own, are_local=True)
        files = (f"{place.path}/{OWN_SETTINGS}", f"{layout.common_dir_of(place.path)}/config")
        if any(file in place.setup.hidden for file in files):
            return [setting for setting in own if _shapes_checkout(setting[0])]
        return own + settings.required_filters(own)

    def _read_private(self) -> Settings:
        content = self._place.private.read(OWN_SETTINGS, MOST_BYTES) or b""
        if content == os.fsencode(settings.text(self._hosts_own)):
            return self._hosts_own
        with contextlib.suppress(GitError):
            return parse_settings(self._place.setup, content)
        return []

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
        return self._sparse(self._config.private, self._read_private(), patterns)

    def _needs_no_review(self) -> bool:
        """A jail's own clone or worktree has no file of the user's, unless it is the workspace."""
        given, checkout = self._place.setup, self._checkout
        is_jails = checkout.past.get("is_jails") and checkout.work_tree != given.workspace
        has_extension = is_true(self._config.host.get(EXTENSION, [""])[-1])
        if is_jails and (self._config.facts.get("is_jails") or has_extension):
            return True
        return bool(given.writable.get(f"{layout.common_dir_of(self._place.path)}/config"))

    def reset(self, *, keep_sparse: bool) -> None:
        """Give the private side the host's, whatever a command has made of them."""
        private, own = self._place.private, self._hosts_own
        if self._checkout.is_main and EXTENSION in self._config.private:  # Git has moved these.
            moved = self._config.host.keys() - self._config.private.keys()
            own = [(key, self._config.host[key][-1]) for key in MAINS_OWN if key in moved] + own
        files = {}
        if keep_sparse and self._checkout.work_tree and (jails := self.jails()) != self.hosts():
            own = _less_switches(own) + jails.settings
        else:
            files[PATTERNS] = self._hosts_patterns()
        files[OWN_SETTINGS] = os.fsencode(settings.text(own)) or None
        for name, content in files.items():
            if content is None:
                if private.stat(name):
                    private.remove(name)
            elif content != private.read(name, MOST_BYTES):
                private.write(name, content)

    def send(self, sparse: Sparse) -> None:
        sparse.give_to_host(self._place)
        self._note_hosts()


def _less_switches(own: Settings) -> Settings:
    return [setting for setting in own if setting[0] not in SWITCHES]


def _shapes_checkout(key: str) -> bool:
    return settings.is_format(key) or key in SWITCHES
