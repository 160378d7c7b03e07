"""Workspace files that git, shells, editors and agents on the host run without being asked."""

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
