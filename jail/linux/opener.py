"""Telling the process that opened something from the workers that it has forked since."""

import os


class Opener:
    """A forked worker has copies of the descriptors but no thread, and may end nothing."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_this_process(self) -> bool:
        return self._pid == os.getpid()
