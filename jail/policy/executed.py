"""Workspace files that git, shells, editors and agents on the host run without being asked."""

from collections.abc import Iterable

FILES = (
    "HEAD",  # With it, git may take the workspace itself for a git directory.
    ".envrc",
    ".mcp.json",
    ".mise.toml",
    "mise.toml",
    ".nvim.lua",
    ".exrc",
    ".dir-locals.el",
    ".pre-commit-config.yaml",
    "lefthook.yml",
    ".vscode/tasks.json",
    ".vscode/launch.json",
    ".vscode/settings.json",
    ".vscode/mcp.json",
    ".idea/workspace.xml",
    ".zed/tasks.json",
    ".devcontainer/devcontainer.json",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".cursor/mcp.json",
)
DIRECTORIES = (".husky", ".githooks")
# Inside a git directory.
IN_GIT = ("config", "config.worktree", "commondir", "hooks", "modules", "rebase-merge")
WARNING = "programs on the host may execute it; review it before you use git or an editor there"

_PARENTS = {name.partition("/")[0] for name in FILES if "/" in name}
_GIT_CONTAINERS = ("worktrees", "modules")


def is_hook_directory(path: str) -> bool:
    return path.endswith((".git/hooks", *DIRECTORIES))


def is_sample_hook(path: str) -> bool:
    """`git init` makes these, and git never runs them."""
    directory, _, name = path.rpartition("/")
    return name.endswith(".sample") and directory.rpartition("/")[2] == "hooks"


def matches(path: str, also: Iterable[str] = ()) -> bool:
    """For a relative path that is not a directory, at any depth. `also` are more trees to flag.

    A file or link in place of a parent counts, since it can redirect all that lies below.
    """
    trees = [f"{tree}/" for tree in also]
    if any(tree.startswith(f"{path}/") for tree in trees):
        return True
    if is_sample_hook(path):
        return False
    if path.startswith(tuple(trees)):
        return True
    parts = path.casefold().split("/")
    if ".git" not in parts:
        listed = f"/{path}".endswith(tuple(f"/{name}" for name in FILES))
        return listed or parts[-1] in _PARENTS or any(part in DIRECTORIES for part in parts)
    inside = parts[parts.index(".git") + 1 :]
    if ".git" in inside:  # A repository inside another's git directory.
        return True
    if inside[:1] and inside[0] not in _GIT_CONTAINERS:
        return inside[0] in IN_GIT
    return (
        len(inside) <= 2
        or inside[-1] == "gitdir"
        or any(p in IN_GIT and p != "modules" for p in inside)
    )
