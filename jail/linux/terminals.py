"""Opening a pseudo-terminal: see ioctl_tty(2)."""

import fcntl
import os

_TIOCSPTLCK, _TIOCGPTPEER = 0x40045431, 0x5441
_FLAGS = os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC


def open_pair() -> list[int]:
    """As openpty(3), which before glibc 2.33 loads NSS modules to look up the group `tty`."""
    master = os.open("/dev/ptmx", _FLAGS)
    try:
        fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))
        return [master, fcntl.ioctl(master, _TIOCGPTPEER, _FLAGS)]
    except OSError:
        os.close(master)
        raise
