"""Keeping the launcher from loading anything, once its root is a hostile image.

Its interpreter lives on in that tree, with sockets that the owner trusts. Every way in which Python
or the C library loads code by path is taken away here, for good: an audit hook cannot be removed.
"""

import _locale
import os
import sys
from typing import Any

# Each can make the C library load an NSS module, a locale, a character set or a time zone.
_LOADING_FUNCTIONS = {
    "pwd": "getpwuid getpwnam getpwall",
    "grp": "getgrgid getgrnam getgrall",
    "os": "getlogin getgrouplist initgroups openpty",
    "posix": "getlogin getgrouplist initgroups openpty",
    "_locale": "setlocale gettext dgettext dcgettext",
    "time": "tzset localtime gmtime mktime ctime strftime",
    "_socket": "getprotobyname",
    "socket": "getprotobyname",
}
_LOOKUPS = "getaddrinfo getnameinfo gethostbyname gethostbyaddr getservbyname getservbyport"
_LOADING_EVENTS = {"import", "ctypes.dlopen", *(f"socket.{name}" for name in _LOOKUPS.split())}


class Forbidden(RuntimeError):
    """Not an OSError or ImportError, which callers pass over: the jail ends, and says why."""


def _refuse(*_: object) -> None:
    raise Forbidden("the launcher may look nothing up in an image")


def forbid_loading() -> None:
    """Call while the root is still the host's."""
    _locale.setlocale(_locale.LC_ALL, "C")  # Built in, with its messages and its character set.
    for finders in (sys.path, sys.meta_path, sys.path_hooks, sys.path_importer_cache):
        finders.clear()
    for module, names in _LOADING_FUNCTIONS.items():
        if module in sys.modules:
            vars(sys.modules[module]).update(dict.fromkeys(names.split(), _refuse))
    launcher = os.getpid()

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _LOADING_EVENTS:
            raise Forbidden(f"the launcher may load nothing in an image: {event} {arguments[0]}")
        # A child is a command, such as one of verify's probes, and reads what it likes.
        if event == "open" and _reads_from_image(*arguments[:2]) and os.getpid() == launcher:
            raise Forbidden(f"the launcher may read nothing in an image: {arguments[0]}")

    sys.addaudithook(check)


def _reads_from_image(path: str | bytes | int, mode: str | None) -> bool:
    """`os.open` has no mode. With it the file methods get descriptors, which are only passed on."""
    if mode is None or isinstance(path, int):
        return False
    return not os.fsdecode(path).startswith("/proc/")
