"""For the few differences between kernels that no call can find out."""

import os
import re


def is_at_least(major: int, minor: int) -> bool:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (major, minor)
