"""The hooks that pre-commit has installed on the host, so that a commit needs no network.

The jail has a cache of its own at the same path, since the hooks' scripts name that. In it are the
host's copies of this project's hooks, read-only, and a database that lists no others.
"""

import contextlib
import os
import re

from jail.features.toolchains.plan.installations import Installations
from jail.plan import globs
from jail.plan.draft import Draft
from jail.plan.rules import Access, Rank, Rule, within

VARIABLE = "PRE_COMMIT_HOME"
_LARGEST_DATABASE = 1 << 24
_TABLES = """
CREATE TABLE repos (repo TEXT NOT NULL, ref TEXT NOT NULL, path TEXT NOT NULL,
                    PRIMARY KEY (repo, ref));
CREATE TABLE configs (path TEXT NOT NULL, PRIMARY KEY (path));
"""

Row = tuple[str, str, str]  # A repository, with any dependencies after a colon; its ref; its copy.


def add(installations: Installations) -> None:
    draft, host = installations.draft, installations.draft.host
    config = _config(draft)
    if not config or (cache := _cache(draft)) is None:
        return
    rows = [row for row in _rows(draft, f"{cache}/db.db") if _is_named(row, config)]
    rows = [row for row in rows if os.path.dirname(host.resolve(row[2]).path) == cache]
    if not rows:
        return
    draft.rules.append(Rule(cache, Access.PRIVATE, "pre-commit's cache, private", Rank.SYSTEM))
    for _, _, copy in rows:
        installations.offer(copy)
        draft.not_in_home.add(copy)
        for python in globs.existing(host, copy, "py_env-*/bin/python"):
            installations.add_program(python)
    draft.files[f"{cache}/db.db"] = os.fsdecode(_database(rows))
    draft.variables[VARIABLE] = cache


def _config(draft: Draft) -> str:
    found = draft.host.resolve(f"{draft.workspace}/.pre-commit-config.yaml")
    is_inside = within(found.path, draft.workspace)
    return os.fsdecode(draft.host.read(found.path, 1 << 20)) if is_inside else ""


def _cache(draft: Draft) -> str | None:
    """None if there is none to use, or the profile itself grants or hides it."""
    host = draft.host
    caches = host.variable("XDG_CACHE_HOME") or f"{host.home}/.cache"
    given = draft.locate(host.variable(VARIABLE) or f"{caches}/pre-commit")
    found = host.resolve(given)
    ruled = (rule.path for rule in draft.rules_in_place if rule.origin)
    if any(within(found.path, path) or within(path, found.path) for path in ruled):
        return None
    return found.path if found.is_dir and draft.accepts(found, given) else None


def _is_named(row: Row, config: str) -> bool:
    """Jailed code can write `config`, but must then know both the address and the ref."""
    repo, ref, _ = row
    words = set(re.split(r"""[\s,"'{}\[\]]+""", config))
    for address in (word for word in words if "/" in word or word == "local"):
        if repo == address or repo.startswith(f"{address}:"):
            dependencies = repo[len(address) + 1 :].split(",")
            if all(each in config for each in dependencies) and (
                address == "local" or ref in words
            ):
                return True
    return False


def _rows(draft: Draft, path: str) -> list[Row]:
    if not (content := draft.host.read(path, _LARGEST_DATABASE)):
        return []
    try:
        import sqlite3

        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(content)
            rows = database.execute("SELECT repo, ref, path FROM repos").fetchall()
    except Exception as error:  # Some builds of Python lack sqlite3, or its `deserialize`.
        draft.warnings.append(f"pre-commit must install its hooks again: {path}: {error}")
        return []
    return [row for row in rows if all(isinstance(each, str) for each in row)]


def _database(rows: list[Row]) -> bytes:
    """A new one, since rows that are deleted from a copy stay in its free pages."""
    import sqlite3

    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(_TABLES)
        database.executemany("INSERT OR IGNORE INTO repos VALUES (?, ?, ?)", rows)
        database.commit()
        return database.serialize()
