"""Loading pyseccomp without running ldconfig."""

import contextlib
import ctypes
import sys
import types

_SONAMES = {"c": "libc.so.6", "seccomp": "libseccomp.so.2"}


def load_pyseccomp() -> None:
    """Call only in a process without threads, since it stands in for a module meanwhile.

    pyseccomp asks `ctypes.util` for two libraries, and that runs ldconfig for each, only to learn
    these names. If they fail, as with another C library, the ordinary import is left to follow.
    """
    if "ctypes.util" in sys.modules:
        return
    stand_in = types.ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = _SONAMES.get
    sys.modules["ctypes.util"] = vars(ctypes)["util"] = stand_in
    try:
        with contextlib.suppress(Exception):
            import pyseccomp  # noqa: F401
    finally:
        del sys.modules["ctypes.util"], vars(ctypes)["util"]
