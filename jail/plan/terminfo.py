"""The description of the caller's terminal, if it brings its own, as kitty and Ghostty do."""

import os

from jail.plan import system
from jail.plan.draft import Draft

_MAGIC_NUMBERS = (b"\x1a\x01", b"\x1e\x02")  # Of the two formats in term(5).
_LARGEST = 32768  # That ncurses reads.
_IN_EVERY_JAIL = ("/usr/share/terminfo", "/usr/lib/terminfo", "/lib/terminfo")


def add(draft: Draft) -> None:
    """Copy the one entry into the jail's ~/.terminfo, where every build of ncurses looks."""
    host = draft.host
    name = host.variable("TERM") or ""
    if not name or name.startswith(".") or "/" in name:
        return
    listed = (host.variable("TERMINFO_DIRS") or "").split(":")
    searched = [host.variable("TERMINFO") or "", f"{host.home}/.terminfo", *listed, "/etc/terminfo"]
    letters = (name[0], f"{ord(name[0]):02x}")  # Conda's ncurses has the second kind of directory.
    for directory in filter(os.path.isabs, searched):
        for letter in letters:
            found = host.resolve(path := f"{directory}/{letter}/{name}")
            if not (found.is_file and draft.accepts(found, path)):
                continue
            if os.path.normpath(directory) in _IN_EVERY_JAIL:
                return
            if (entry := host.read(path, _LARGEST)).startswith(_MAGIC_NUMBERS):
                copies = (f"{system.HOME}/.terminfo/{each}/{name}" for each in letters)
                draft.files |= dict.fromkeys(copies, os.fsdecode(entry))
                return
