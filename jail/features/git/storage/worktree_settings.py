"""The settings and sparse patterns that one worktree has for itself. They only flow into a jail."""

import os

from jail.features.git.storage import layout, settings
from jail.features.git.storage.checkout import HOST_SIDE, Checkout
from jail.features.git.storage.merging import mark

_SETTINGS, _PATTERNS = _NAMES = "config.worktree", "info/sparse-checkout"
_MOST_BYTES = 1 << 24


def bring_in(checkout: Checkout) -> None:
    host = checkout.place.host
    if "own_settings" not in checkout.past and not any(map(host.stat, _NAMES)):
        return
    now = mark(f"{host.top}/{name}" for name in _NAMES)
    if now != checkout.past.get("own_settings_mark"):
        checkout.remember(own_settings=_read(checkout), own_settings_mark=now)
        reset(checkout)


def reset(checkout: Checkout) -> None:
    """Give the private side the host's, whatever a command has made of them."""
    place = checkout.place
    is_hidden = f"{place.path}/{_PATTERNS}" in place.setup.hidden
    patterns = None if is_hidden else place.host.read(_PATTERNS, _MOST_BYTES)
    own = os.fsencode(settings.text(checkout.past.get("own_settings", ())))
    for name, content in {_SETTINGS: own or None, _PATTERNS: patterns}.items():
        if content is None:
            if place.private.stat(name):
                place.private.remove(name)
        elif content != place.private.read(name, _MOST_BYTES):
            place.private.write(name, content)


def _read(checkout: Checkout) -> settings.Settings:
    place, scoped = checkout.place, checkout.git[HOST_SIDE].settings_by_scope()
    own = settings.for_a_jail((s for scope, s in scoped if scope == "worktree"), are_local=True)
    files = (f"{place.path}/{_SETTINGS}", f"{layout.common_dir_of(place.path)}/config")
    if any(file in place.setup.hidden for file in files):
        return [setting for setting in own if settings.is_format(setting[0])]
    return own + settings.required_filters(own)
