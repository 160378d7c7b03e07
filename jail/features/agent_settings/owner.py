"""Bringing the user's set-up into a lasting home, where earlier jails have left what they liked.

STATE/homes/NAME/settings/AGENT.json   What was brought last time, which tells who has changed what.
"""

import contextlib
import json
import os
import re
from hashlib import sha256
from typing import Any

from jail.errors import SetupError, host_failures
from jail.features.agent_settings import formats, merging
from jail.features.agent_settings.bundle import MAX_FILE, Bundle, Bundles, Document
from jail.features.homes.owner import OpenHome
from jail.linux import atomic, locks, mounts
from jail.linux.descriptors import closing
from jail.owner.part import Opening, Part

_VERSION = 1


class BroughtSettings(Part):
    def __init__(self, opening: Opening) -> None:
        home = next(part for part in opening.parts if isinstance(part, OpenHome))
        self._entries, self._warn = home.entries, opening.warn
        self._directories: set[str] = set()  # Those that are in place.
        folder = f"{home.stored.directory}/settings"
        with host_failures("bring the agent's settings into its home"), locks.directory(folder):
            for bundle in opening.plan.facts[Bundles]:
                self._bring(bundle, f"{folder}/{bundle.agent}.json")

    def _bring(self, bundle: Bundle, record: str) -> None:
        before = _last_time(record)
        for path in before["copies"].keys() - bundle.copies.keys():
            with contextlib.suppress(OSError, ValueError):
                self._take_back(path, before["copies"][path])
        marks = {
            path: self._copy(path, source, before["copies"].get(path))
            for path, source in bundle.copies.items()
        }
        gone = dict.fromkeys(before["documents"], Document({}, {}))
        for path, document in (gone | bundle.documents).items():
            self._merge(path, document, before["documents"].get(path, ""))
        for note in bundle.notes:
            lacks_a_hook = re.search(r"\bhooks\[\d+\][,;]", note)  # It may be a guard.
            if lacks_a_hook or note not in before["notes"]:
                self._warn(note)
        texts = {
            path: formats.dump(path, document.wanted)
            for path, document in bundle.documents.items()
            if not document.only_if_absent
        }
        now = {"version": _VERSION, "copies": marks, "documents": texts, "notes": bundle.notes}
        if now != before:
            atomic.write(record, json.dumps(now).encode(), durable=True)

    def _take_back(self, path: str, last: list[Any]) -> None:
        """The user's text goes, as after `--hide`. What the agent has added at its end stays."""
        saved = self._entries.read(path, 2 * MAX_FILE) or b""
        if _mark(saved) == last:
            self._entries.remove(path)
        elif _mark(saved[: last[0]]) == last:
            self._entries.write(path, saved[last[0] :], 0o600)

    def _copy(self, path: str, source: str, last: list[Any] | None) -> list[Any]:
        """The user's text comes back. What the agent has added at its end, as a memory, stays."""
        with closing(mounts.open_path(source)) as fd:
            if not os.path.isfile(reopened := f"/proc/self/fd/{fd}"):
                raise SetupError(f"{source} has just been replaced; try again")
            with open(reopened, "rb") as file:
                content, is_program = file.read(MAX_FILE), bool(os.fstat(fd).st_mode & 0o100)
        mark, added = _mark(content), b""
        last = last or mark
        saved = self._saved(path)
        if saved is not None and _mark(saved[: last[0]]) == last:
            added = saved[last[0] :]
        elif saved not in (None, content):
            self._set_aside(path, "differs from yours")
        self._entries.write(path, content + added, 0o700 if is_program else 0o600)
        return mark

    def _merge(self, path: str, document: Document, last: str) -> None:
        data = self._saved(path)
        if data is not None and document.only_if_absent:
            return
        before = formats.parse(path, last.encode())
        try:
            saved = formats.parse(path, data or b"")
            merged = merging.updated(saved, before, document.wanted, document.enforced)
            if merged == saved:  # Its comments stay, and a running agent's save is not raced.
                return
            text = formats.dump(path, merged)
        except (ValueError, RecursionError):
            self._set_aside(path, "cannot be read as settings")
            text = formats.dump(path, document.wanted)
        self._entries.write(path, text.encode(), 0o600)

    def _saved(self, path: str) -> bytes | None:
        """What the home has at `path`, once all that is not a plain file is out of the way."""
        if (directory := os.path.dirname(path)) not in self._directories:
            if obstacle := self._entries.make_directories_for(path):
                self._set_aside(obstacle, "is not a directory")
                self._entries.make_directories_for(path)
            self._directories.add(directory)
        try:
            return self._entries.read(path, 2 * MAX_FILE)
        except ValueError as error:
            self._set_aside(path, str(error))
            return None

    def _set_aside(self, path: str, why: str) -> None:
        aside = self._entries.set_aside(path)
        self._warn(f"~/{path} in the jail's home {why}, so it is now ~/{aside}")


def _mark(content: bytes) -> list[Any]:
    return [len(content), sha256(content).hexdigest()]


def _last_time(record: str) -> dict[str, Any]:
    try:
        with open(record, "rb") as file:
            found = json.load(file)
    except FileNotFoundError:
        return {"version": _VERSION, "copies": {}, "documents": {}, "notes": []}
    except ValueError:
        found = None
    if not isinstance(found, dict) or found.get("version") != _VERSION:
        raise SetupError(f"{record} is damaged, or not in format {_VERSION}; delete that file")
    return found
