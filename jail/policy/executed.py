"""Workspace files that git, shells, editors and agents on the host run without being asked."""

from collections.abc import Callable, Iterable

# Held directories, each with the programs and the directory in a home that show its tool.
HELD = {
    ".claude": ("claude", "~/.claude"),
    ".codex": ("codex", "~/.codex"),
    ".gemini": ("gemini", "~/.gemini"),
    ".cursor": ("cursor", "~/.cursor"),
    ".vscode": ("code", "codium", "~/.vscode", "~/.vscode-server"),
    ".idea": ("idea", "~/.config/JetBrains"),
    ".zed": ("zed", "~/.config/zed"),
    ".husky": (),
    ".githooks": (),
}
WORK_TREES = ".claude/worktrees"  # It lies in a held directory, but holds work and no settings.
# An empty directory in each copy of a held one, which git in the jail ignores. Without it,
# `git clean -d` and `git stash -u` would try to remove the copy, which is a mount, and fail.
KEEP = ".jail-keep"
# These stay live. Their tools ask before they obey a changed one, or run it only when told to.
LIVE = (
    *(".envrc", ".mcp.json", ".mise.toml", "mise.toml", ".nvim.lua", ".exrc", ".dir-locals.el"),
    *(".pre-commit-config.yaml", "lefthook.yml", ".devcontainer/devcontainer.json"),
)
WARNING = "programs on the host may execute it; review it before you use git or an editor there"

SETTINGS_FILES = ("config", "config.worktree")  # In the order in which git reads them.
_IN_GIT = (*SETTINGS_FILES, "commondir", "gitdir", "hooks")


def is_git_directory(has: Callable[[str], bool]) -> bool:
    """Whether git could take a directory with these names for a repository, and obey its config."""
    return has("HEAD") and (has("commondir") or (has("objects") and has("refs")))


def is_hook_directory(path: str) -> bool:
    return path.endswith((".git/hooks", *HELD))


def matches(path: str, also: Iterable[str] = ()) -> bool:
    """For a relative path that is not a directory, at any depth. `also` are more trees to flag.

    A file or link in place of a parent counts, since it can redirect all that lies below.
    """
    trees = [f"{tree}/" for tree in also]
    if path.startswith(tuple(trees)) or any(tree.startswith(f"{path}/") for tree in trees):
        return True
    path = path.rpartition(f"{WORK_TREES}/")[2]
    parts = path.casefold().split("/")
    if ".git" in parts:
        inside = parts[parts.index(".git") + 1 :]
        return not inside or not set(_IN_GIT).isdisjoint(inside)
    # With HEAD, git may take a directory for a repository.
    listed = f"/{path}".endswith(tuple(f"/{name}" for name in (*LIVE, "HEAD", ".devcontainer")))
    return listed or not HELD.keys().isdisjoint(parts)
