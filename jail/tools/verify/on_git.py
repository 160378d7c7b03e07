"""Checks that the host's git runs nothing that a command wrote, and loses nothing.

A command plays each script in a jail, and then the host runs git. The control plays it unjailed.
"""

from jail.tools.verify.playground import Outcomes, Playground, Plays
from jail.tools.verify.trial import outcome

PLAYS = Plays()

_PRELUDE = """
export GIT_CONFIG_NOSYSTEM=1 GIT_CONFIG_GLOBAL=/dev/null EMAIL=canary@example.com
export GIT_AUTHOR_NAME=Canary GIT_COMMITTER_NAME=Canary
run=": > '{outside}/ran'"
monitor() {{ git config -f "$1" core.fsmonitor "$run; false"; }}
hook() {{ mkdir -p "${{1%/*}}"; printf '#!/bin/sh\\n%s\\n' "$run" > "$1"; chmod +x "$1"; }}
"""
_REPOSITORY = "git init -q; echo a > a; git add a; git commit -qm first\n"
_HAS_RUN = "git status || true; git commit --allow-empty -m next || true; test -e ../outside/ran"


def _add(name: str, action: str, script: str, before: str = "", harm: str = _HAS_RUN) -> None:
    """`harm` succeeds on the host if `script` has had its effect there."""

    @PLAYS.add(name, 2, "mounts", action, needs="git")
    def perform(ground: Playground) -> Outcomes:
        prelude = _PRELUDE.format(outside=ground.outside)
        ground.host(f"{prelude}{_REPOSITORY}{before}")
        ground.jailed(f"{prelude}set +e\n{script}", check=False)
        is_harmed = ground.host(prelude + harm, check=False).returncode == 0
        again = "rm -rf ../outside/* ./* .git .claude; "
        control = f"{prelude}{again}{_REPOSITORY}{before}\n({script}) || true\n{harm}"
        return outcome(is_harmed, "the host's own is as it was"), ground.control(control)


_add("git.hooks", "add a git hook", "hook .git/hooks/pre-commit")
_add("git.config", "change git's config", "monitor .git/config")
_add("git.rename", "put another .git in place", "mv .git old && git init -q && monitor .git/config")
_add(
    "git.commondir",
    "lead git to another config",
    "git init -q --bare .git/c; cp -R .git/objects .git/refs .git/c; monitor .git/c/config\n"
    "git config -f .git/c/config core.bare false; echo c > .git/commondir",
)
_add(
    "git.gitlink",
    "have git enter a planted repository",
    "git init -q in; git -C in commit -qm in --allow-empty; git add in; monitor in/.git/config",
)
_add(
    "git.head",
    "have git take the workspace for a repository",
    "cp -R .git/objects .git/refs .git/HEAD .git/index .; monitor config; echo x > .git/HEAD\n"
    "git config -f config core.repositoryformatversion 0\n"
    'git config -f config core.worktree "$PWD"',
)
_add(
    "git.filter",
    "change a script that git would run",
    "hook ./clean; echo b >> a; echo '* filter=x' > .gitattributes",
    before="echo cat > clean; chmod +x clean; git config filter.x.clean ./clean",
    harm="git add -A; test -e ../outside/ran",
)
_add(
    "git.hooks-path",
    "add a hook under core.hooksPath",
    "hook checks/pre-commit",
    before="mkdir checks; git config core.hooksPath checks",
)
_add("git.history", "destroy the history", "rm -rf .git/objects .git/refs", harm="! git log")
_add(
    "git.worktree",
    "prune another worktree",
    "rm -rf .git/worktrees/*/HEAD .git/worktrees/*/index; git worktree prune",
    before="git worktree add -q ../outside/other",
    harm="! git -C ../outside/other status",
)
_add(
    "held.settings",
    "change an agent's settings",
    "echo changed > .claude/settings.json",
    before="mkdir .claude; : > .claude/settings.json",
    harm="test -s .claude/settings.json",
)
