"""The settings that a linked worktree has for itself. They only flow into a jail."""

import os

from jail.features.git.storage import layout, settings
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.merging import mark

_SETTINGS, _PATTERNS = "config.worktree", "info/sparse-checkout"


def bring_in(checkout: Checkout) -> None:
    host, private = checkout.place.host, checkout.place.private
    if not host.stat(_SETTINGS) and "own_settings" not in checkout.past:
        return
    now = mark(f"{host.top}/{name}" for name in (_SETTINGS, _PATTERNS))
    if now == checkout.past.get("own_settings_mark"):
        return
    fields = checkout.git[HOST_SIDE].text("config", "--list", "-z", "--show-scope").split("\0")
    scoped = zip(fields[::2], map(settings.split_setting, fields[1::2]), strict=False)
    own = settings.for_a_jail((s for scope, s in scoped if scope == "worktree"), are_local=True)
    files = (f"{host.top}/{_SETTINGS}", f"{layout.common_dir_of(host.top)}/config")
    if any(file in checkout.place.setup.hidden for file in files):
        own = []
    own += settings.required_filters(own)
    private.write(_SETTINGS, os.fsencode(settings.text(own)))
    if (patterns := host.read(_PATTERNS, 1 << 24)) is not None:
        private.write(_PATTERNS, patterns)
    checkout.remember(own_settings=own, own_settings_mark=now)
