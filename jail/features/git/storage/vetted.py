"""The record of each `.git`, bare repository, held directory and long path that is the user's."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from jail.features.git.storage import layout, setup
from jail.features.git.storage.writers import Writer
from jail.linux import inodes


def identity(path: str) -> str | None:
    """It changes when a directory is replaced, and when a file or link is in any way."""
    with contextlib.suppress(OSError):
        found = os.lstat(path)
        is_directory = os.path.isdir(path) and not os.path.islink(path)
        return inodes.birth(path) if is_directory else f"{found.st_ino} {found.st_ctime_ns}"
    return None


def points_to(dot_git: str, names: object) -> bool:
    """True also if `names` is None."""
    return names is None or layout.pointer(dot_git, b"gitdir: ") == names


class Record:
    """STATE/repositories/vetted/ has a file for each."""

    def __init__(self, state_dir: str, name_for: Callable[[str], str] = setup.name_for) -> None:
        self._top, self._name_for = f"{state_dir}/repositories/vetted", name_for

    def get(self, path: str) -> dict[str, Any]:
        return setup.load(f"{self._top}/{self._name_for(path)}")

    def has(self, path: str) -> bool:
        facts = self.get(path)
        return facts.get("identity", "") == identity(path) and points_to(path, facts.get("names"))

    def is_made_by_jail(self, path: str) -> bool:
        return bool(self.get(path).get("is_jails")) and self.has(path)

    def was_open_to_the_killed(self, path: str, suspects: list[Writer]) -> bool:
        """Whether a jail that had no mount on it yet has been killed, and so could not check it."""
        killed = (each.file for each in suspects if not each.is_alive)
        return not set(self.get(path).get("open_to", ())).isdisjoint(killed)

    def close_to(self, path: str, jails: list[Writer]) -> None:
        facts, gone = self.get(path), {each.jails_file for each in jails}
        if not gone.isdisjoint(facts.get("open_to", ())):
            facts["open_to"] = sorted(set(facts["open_to"]) - gone)
            setup.save(f"{self._top}/{self._name_for(path)}", facts)

    def add(self, path: str, found: object, **more: object) -> None:
        """`is_jails` says that a jail made it, and `suspect` is an identity that is not vetted.

        A command may change a `.git` while it is checked, so `names` and `git_dir` say what the
        check saw: the path in a pointer, and the directory that the `.git` leads to.
        `open_to` has the jails whose commands were running when jail made it.
        """
        facts = {"path": path, "identity": found, **more}
        setup.save(f"{self._top}/{self._name_for(path)}", facts)


def is_linked_by_a_jail(place: layout.Place) -> bool:
    """For a linked git directory. Its past is only in the store of the jail that made it."""
    back = layout.pointer("gitdir", tree=place.host)
    known = Record(place.setup.state_dir).get(back) if back else {}
    is_on_record = known.get("is_jails") and known.get("git_dir") == place.path
    return bool(is_on_record or setup.load(f"{place.records}/past.json").get("is_jails"))
