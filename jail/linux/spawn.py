"""posix_spawn(3) of a session leader, which only some builds of Python offer."""

import ctypes
import os
from collections.abc import Iterable, Mapping, Sequence

from jail.linux.libc import libc

_SETSIGDEF, _SETSID = 0x04, 0x80  # The same in glibc and musl.
_Opaque = ctypes.c_long * 64  # Room for either library's attributes, file actions or signal set.


def _check(code: int, about: bytes | None = None) -> None:
    if code:
        raise OSError(code, os.strerror(code), about)


def _strings(items: Sequence[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(items) + 1))(*items)


class SessionSpawner:
    """Its children start in a new session, with `default_signals` no longer ignored."""

    def __init__(self, default_signals: Iterable[int] = ()) -> None:
        self._attributes, signals = _Opaque(), _Opaque()
        for number in default_signals:
            libc.sigaddset(signals, number)
        _check(libc.posix_spawnattr_init(self._attributes))
        _check(libc.posix_spawnattr_setsigdefault(self._attributes, signals))
        _check(libc.posix_spawnattr_setflags(self._attributes, _SETSIGDEF | _SETSID))

    def spawn(
        self,
        path: bytes,
        argv: Sequence[bytes],
        env: Mapping[str, str],
        fds: Mapping[int, int],
        terminal: str | None = None,
    ) -> int:
        """`fds` has our descriptor for each of the child's. `terminal` becomes its own."""
        actions, pid = _Opaque(), ctypes.c_int()
        _check(libc.posix_spawn_file_actions_init(actions))
        try:
            if terminal:  # A session leader takes the first terminal that it opens.
                name = os.fsencode(terminal)
                _check(libc.posix_spawn_file_actions_addopen(actions, 0, name, os.O_RDWR, 0))
            for theirs, ours in fds.items():
                _check(libc.posix_spawn_file_actions_adddup2(actions, ours, theirs))
            variables = _strings([os.fsencode(f"{name}={value}") for name, value in env.items()])
            arguments = (path, actions, self._attributes, _strings(argv), variables)
            _check(libc.posix_spawn(ctypes.byref(pid), *arguments), path)
        finally:
            libc.posix_spawn_file_actions_destroy(actions)
        return pid.value
