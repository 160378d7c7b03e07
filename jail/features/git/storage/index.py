"""The index, as the records that `git ls-files` prints: "TAG MODE ID STAGE\\tPATH".

Only such records cross to the host, never the file, with its extensions and cached file times.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from jail.features.git.storage.history import Version
from jail.features.git.storage.objects import object_id
from jail.features.git.storage.running import Git

Records = tuple[bytes, ...]  # Of one path: several while it is unmerged.
GITLINK = b"160000"
SKIPPED, CHECKED = b"S", b"H"
_RECORD = rb"[HSM] (100644|100755|120000|160000) ([0-9a-f]{40}|[0-9a-f]{64}) [0-3]\t.+"


def listing(git: Git) -> bytes:
    return git("ls-files", "-z", "--stage", "-t")


def differing(
    listings: list[bytes], also: Iterable[str]
) -> tuple[set[bytes], list[dict[bytes, Records]]]:
    """The records that all listings share, and by path the others of each.

    Unmerged ones, and those at or below a path in `also`, always count among the others.
    """
    sets = [set(each.split(b"\0")[:-1]) for each in listings]
    shared = set.intersection(*sets)
    shared.difference_update(_at_or_below(listings[0], also))
    if b"\0M " in b"\0" + listings[0]:
        shared = {record for record in shared if not record.startswith(b"M")}
    return shared, [by_path(each - shared) for each in sets]


def _at_or_below(listed: bytes, paths: Iterable[str]) -> Iterator[bytes]:
    for path in map(os.fsencode, paths):
        for match in re.finditer(b"\t" + re.escape(path) + rb"(?=[/\0])[^\0]*", listed):
            yield listed[listed.rfind(b"\0", 0, match.start()) + 1 : match.end()]


def by_path(records: Iterable[bytes]) -> dict[bytes, Records]:
    found: dict[bytes, Records] = {}
    for record in sorted(records):
        path = record.partition(b"\t")[2]
        found[path] = (*found.get(path, ()), record)
    return found


def joined(shared: set[bytes], others: Mapping[bytes, Records]) -> bytes:
    return b"\0".join([*shared, *(record for each in others.values() for record in each), b""])


def is_valid(records: Records | None) -> bool:
    return all(re.fullmatch(_RECORD, record, re.DOTALL) for record in records or ())


def is_gitlink(records: Records | None) -> bool:
    return any(record[2:8] == GITLINK for record in records or ())


def gitlinks(listed: bytes) -> list[str]:
    """The paths that the host's `git status` enters."""
    return [
        os.fsdecode(path) for path in re.findall(rb"\0[HM] 160000 [^\t]+\t([^\0]+)", b"\0" + listed)
    ]


def blobs(changes: Iterable[Records | None]) -> set[str]:
    records = (record for each in changes for record in each or () if record[2:8] != GITLINK)
    return {record.split(b" ")[2].decode() for record in records}


def versions(changes: Iterable[Records | None]) -> Iterator[Version]:
    for record in (record for each in changes for record in each or ()):
        facts, _, path = os.fsdecode(record).partition("\t")
        _, mode, blob, _ = facts.split()
        yield Version(mode, blob, path)


def tagged(records: Records | None, tag: bytes) -> Records | None:
    return records and tuple(r if r.startswith(b"M") else tag + r[1:] for r in records)


def only_intended(git: Git, changes: Mapping[bytes, Records | None]) -> set[bytes]:
    """The paths among these that `git add -N` has put in. Each is listed as an empty file."""
    ids = {path: blob for path, records in changes.items() for blob in blobs([records])}
    empty = {path for path, blob in ids.items() if blob == object_id(b"blob", b"", blob)}
    if empty:
        nothing = object_id(b"tree", b"", ids[min(empty)])
        options = "-z --cached --name-only --no-renames --ita-invisible-in-index"
        empty -= set(git("diff-index", *options.split(), nothing).split(b"\0"))
    return empty


def change(
    git: Git,
    changes: Mapping[bytes, Records | None],
    id_length: int,
    file: str | None = None,
    intended: Collection[bytes] = (),
) -> None:
    """`file` is an index other than the repository's own."""
    env = {"GIT_INDEX_FILE": file} if file else {}
    orders = [b"0 %s\t%s\0" % (b"0" * id_length, path) for path in changes]
    records = [r for path, each in changes.items() if path not in intended for r in each or ()]
    orders += (record[2:] + b"\0" for record in records)
    git("update-index", "-z", "--index-info", input=b"".join(orders), env=env)
    if skipped := [r.partition(b"\t")[2] + b"\0" for r in records if r.startswith(SKIPPED)]:
        git("update-index", "--skip-worktree", "-z", "--stdin", input=b"".join(skipped), env=env)
    if intended:
        _intend(git, intended)


def refresh(git: Git) -> None:
    """New entries lack their files' times, and commands such as `merge --abort` go by those."""
    git.attempt("update-index", "-q", "--unmerged", "--ignore-submodules", "--refresh")


def _intend(git: Git, paths: Collection[bytes]) -> None:
    """`git add -N` wants the files, so it gets empty ones that no jail can swap."""
    import tempfile

    plain = [path for path in paths if not {b"", b".", b".."} & set(path.split(b"/"))]
    with tempfile.TemporaryDirectory(prefix="jail-git.") as top:
        os.chmod(top, 0o755)  # For --user.
        for path in (f"{top}/{os.fsdecode(path)}" for path in plain):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.mknod(path, 0o644)
        env = {"GIT_WORK_TREE": top, "GIT_LITERAL_PATHSPECS": "1"}
        options = "-N -f --pathspec-file-nul --pathspec-from-file=-"
        git("add", *options.split(), input=b"\0".join(plain), env=env)
