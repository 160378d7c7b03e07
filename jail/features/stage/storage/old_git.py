"""A stage of format 1 or 2 has its changes to `.git` among its files. They are applied as files."""

import re

# Only these are applied unasked. Anything else in a git directory counts as executed.
_GITS_OWN = re.compile(
    r"((modules/.+|worktrees/[^/]+)/)?"
    r"((lfs/)?objects/([0-9a-f/]+|pack/pack-[0-9a-f]+\.\w+|info/(packs|commit-graph))"
    r"|(logs/)?(refs/.*|HEAD)|index|packed-refs|reftable/.*|(ORIG|FETCH|MERGE)_HEAD|MERGE_M\w+"
    r"|COMMIT_EDITMSG|AUTO_MERGE|description|info/(refs|exclude)|hooks/[\w-]+\.sample)"
)


def repository_of(path: str) -> str | None:
    """The `.git` that `path` is in."""
    above, is_inside, _ = f"/{path}".partition("/.git/")
    return f"{above}/.git"[1:] if is_inside else None


def is_gits_own(path: str) -> bool:
    return _GITS_OWN.fullmatch(f"/{path}".partition("/.git/")[2]) is not None


def is_object(path: str) -> bool:
    return is_gits_own(path) and re.search(r"/objects/([0-9a-f]{2}|pack)/", path) is not None


def says_nothing(path: str, action: str) -> bool:
    """A killed git's lock; or what `gc` and `worktree prune` delete, which the host may need."""
    is_upkeep = "/objects/" in path or "/worktrees/" in path
    return (
        path.endswith(".lock")
        or (action == "deleted" and is_upkeep)
        or (action == "changed" and is_object(path))
    )
