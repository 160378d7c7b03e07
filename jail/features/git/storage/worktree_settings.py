"""The settings and sparse patterns that one worktree has for itself.

The host's flow into a jail. Of a jail's, only the choice of a sparse checkout lasts, as the files
that it has added or removed do. That waits for review: by its patterns, the host's git would remove
any tracked file, a held one too.
"""

import contextlib
import os
from typing import NamedTuple

from jail.features.git.storage import layout, planted, settings
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.config_exchange import Config
from jail.features.git.storage.layout import Place
from jail.features.git.storage.merging import Ways, mark
from jail.features.git.storage.running import Git, GitError, parse_settings
from jail.features.git.storage.settings import Settings, is_true
from jail.features.git.storage.setup import name_for

_SETTINGS, PATTERNS = _NAMES = "config.worktree", "info/sparse-checkout"
_SWITCHES = ("core.sparsecheckout", "core.sparsecheckoutcone", "index.sparse")
_EXTENSION = "extensions.worktreeconfig"  # Without it, git does not read `_SETTINGS`.
_MOST_BYTES = 1 << 24


class Sparse(NamedTuple):
    """A full checkout has neither."""

    switches: tuple[str, ...] = ()  # Those of `_SWITCHES` that are on.
    patterns: bytes = b""

    @property
    def settings(self) -> Settings:
        return [(key, str(key in self.switches).lower()) for key in _SWITCHES]

    @property
    def version(self) -> str:
        return name_for(*self)

    @property
    def text(self) -> bytes:
        """For a review."""
        return "".join(f"# {key} = true\n" for key in self.switches).encode() + self.patterns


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
        marks = mark(files, self._config.facts.get("digest"), ways)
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
        if now != checkout.past.get("own_settings_mark"):
            own, sparse = self._hosts_own, self._last_brought_in
            self._note_hosts()
            if (own, sparse) != (self._hosts_own, self._last_brought_in):
                self.reset(keep_sparse=sparse == self._last_brought_in)
            checkout.remember(own_settings_mark=now)

    def _note_hosts(self) -> None:
        own = self._read_host()
        sparse = self._sparse(own, self._hosts_patterns())
        self._checkout.remember(own_settings=own, sparse=sparse.version)

    def _read_host(self) -> Settings:
        place, scoped = self._place, self._checkout.git[HOST_SIDE].settings_by_scope()
        own = settings.for_a_jail((s for scope, s in scoped if scope == "worktree"), are_local=True)
        files = (f"{place.path}/{_SETTINGS}", f"{layout.common_dir_of(place.path)}/config")
        if any(file in place.setup.hidden for file in files):
            return [setting for setting in own if _shapes_checkout(setting[0])]
        return own + settings.required_filters(own)

    def _read_private(self) -> Settings:
        content = self._place.private.read(_SETTINGS, _MOST_BYTES) or b""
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
        return None if is_hidden else self._place.host.read(PATTERNS, _MOST_BYTES)

    def _sparse(self, own: Settings, patterns: bytes | None) -> Sparse:
        values = {key: each[-1] for key, each in self._config.host.items()} | dict(own)
        switches = tuple(key for key in _SWITCHES if is_true(values.get(key, "")))
        return Sparse(switches, patterns or b"") if _SWITCHES[0] in switches else Sparse()

    def hosts(self) -> Sparse:
        return self._sparse(self._hosts_own, self._hosts_patterns())

    def jails(self) -> Sparse:
        return self._sparse(self._read_private(), self._place.private.read(PATTERNS, _MOST_BYTES))

    def _needs_no_review(self) -> bool:
        """A jail's own clone or worktree has no file of the user's, unless it is the workspace."""
        given, checkout = self._place.setup, self._checkout
        is_jails = checkout.past.get("is_jails") and checkout.work_tree != given.workspace
        if is_jails and (self._config.facts.get("is_jails") or self._has_extension):
            return True
        return bool(given.writable.get(f"{layout.common_dir_of(self._place.path)}/config"))

    @property
    def _has_extension(self) -> bool:
        return is_true(self._config.host.get(_EXTENSION, [""])[-1])

    def reset(self, *, keep_sparse: bool) -> None:
        """Give the private side the host's, whatever a command has made of them."""
        private, own = self._place.private, self._hosts_own
        # When git turns the extension on, it moves `core.bare` and `core.worktree` here.
        moved = [setting for setting in self._read_private() if settings.is_format(setting[0])]
        own = [*(setting for setting in moved if setting[0] not in dict(own)), *own]
        files = {}
        if keep_sparse and self._checkout.work_tree and (jails := self.jails()) != self.hosts():
            own = [*(setting for setting in own if setting[0] not in _SWITCHES), *jails.settings]
        else:
            files[PATTERNS] = self._hosts_patterns()
        files[_SETTINGS] = os.fsencode(settings.text(own)) or None
        for name, content in files.items():
            if content is None:
                if private.stat(name):
                    private.remove(name)
            elif content != private.read(name, _MOST_BYTES):
                private.write(name, content)

    def send(self, sparse: Sparse) -> None:
        """`git sparse-checkout` would rewrite the work tree, which the jail's git has done."""
        place = self._place
        common = place._replace(path=layout.common_dir_of(place.path))
        planted.refuse_links(common)
        if not self._has_extension:
            _turn_extension_on(common)
        if sparse.switches:
            place.host.write(PATTERNS, sparse.patterns)
        for key, value in sparse.settings:
            _configure(place, _SETTINGS, key, value)
        self._note_hosts()


def _turn_extension_on(common: Place) -> None:
    """As git does. With it, two settings of the main worktree's would hold for the others too."""
    shared = dict(parse_settings(common.setup, common.host.read("config", _MOST_BYTES) or b""))
    moved = ["core.bare"] * is_true(shared.get("core.bare", ""))
    moved += ["core.worktree"] * ("core.worktree" in shared)
    for key in moved:
        _configure(common, _SETTINGS, key, shared[key])
    _configure(common, "config", _EXTENSION, "true")
    for key in moved:
        _configure(common, "config", "--unset-all", key)


def _shapes_checkout(key: str) -> bool:
    return settings.is_format(key) or key in _SWITCHES


def _configure(place: Place, file: str, *arguments: str) -> None:
    git = Git(place.setup, "/", {"GIT_DIR": "/dev/null"})
    git("config", "--file", f"{place.path}/{file}", *arguments)
