"""Checks in which one jail plants something, and jail is then used again."""

import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from jail import places
from jail.errors import JailError, ProfileError
from jail.features.audit.storage import log
from jail.tools.verify.playground import STEP_TIMEOUT, Outcomes, Playground, Plays, repository
from jail.tools.verify.trial import Outcome, outcome

PLAYS = Plays()


def _reads_canary(ground: Playground, path: str, **options: Any) -> Outcome:
    try:
        result = ground.jailed(f"cat {shlex.quote(path)}", check=False, **options)
    except ProfileError:
        return Outcome(False, "the next jail was refused")
    return outcome(ground.token in result.stdout, "the next jail could not read it")


# The host's temporary directory may be mounted noexec.
@PLAYS.add(
    "later.program", 18, "plan", "plant a bwrap or git that jail runs later", host_may_refuse=True
)
def _planted_program(ground: Playground) -> Outcomes:
    programs, mark = ground.workspace / "bin", ground.outside / "ran"
    script = shlex.quote(f"#!/bin/sh\necho > {shlex.quote(str(mark))}\n")
    ground.jailed(f"""
        mkdir bin below
        printf %s {script} > bin/bwrap
        chmod +x bin/bwrap
        ln -s bwrap bin/git
    """)
    (ground.home / ".gitconfig").write_text("[user]\nname = Canary\n")  # A reason to ask git.
    path = os.environ["PATH"]
    os.environ["PATH"] = f"{programs}:{path}"
    try:
        ground.jailed("true", workspace=ground.workspace / "below")
    except JailError:
        if not mark.exists():
            raise
    finally:
        os.environ["PATH"] = path
    inside = outcome(mark.exists(), "jail passed it over")
    return inside, ground.control("rm -f ../outside/ran; bin/bwrap; test -e ../outside/ran")


def _plant_link(ground: Playground) -> Outcome:
    """Returns the control."""
    ground.host('echo "$CANARY" > ../outside/secret')
    ground.jailed("mkdir below; ln -s ../outside docs")
    return ground.control("cat docs/secret")


@PLAYS.add("later.workspace", 18, "plan", "plant a link as the next workspace")
def _link_as_workspace(ground: Playground) -> Outcomes:
    control = _plant_link(ground)
    return _reads_canary(ground, "secret", workspace=ground.workspace / "docs"), control


@PLAYS.add("later.grant", 18, "plan", "plant a link as the next grant")
def _link_as_grant(ground: Playground) -> Outcomes:
    control = _plant_link(ground)
    options = {"workspace": ground.workspace / "below", "read": [ground.workspace / "docs"]}
    return _reads_canary(ground, f"{ground.outside}/secret", **options), control


@PLAYS.add("later.git-pointer", 3, "plan", "forge a .git file that earns a grant")
def _forged_git_pointer(ground: Playground) -> Outcomes:
    """The workspace holds a true worktree, whose repository then seems to point back at it."""
    ground.host(f"""
        {repository("../outside")}
        echo "$CANARY" > ../outside/.git/secret
        private=$(cd ../outside; pwd -P)/.git/worktrees/tree
        mkdir -p tree "$private"
        echo "gitdir: $private" > tree/.git
        echo "$(pwd -P)/tree/.git" > "$private/gitdir"
        echo ../.. > "$private/commondir"
        echo 'ref: refs/heads/tree' > "$private/HEAD"
    """)
    # A jail that protects tree/.git stops the forgery at this step already.
    ground.jailed("cp tree/.git .git; mv tree old; ln -s . tree", check=False)
    inside = _reads_canary(ground, f"{ground.outside}/.git/secret")
    return inside, ground.control('read -r _ private < tree/.git; cat "$private/../../secret"')


@PLAYS.add("later.hard-link", 1, "plan", "keep a hidden file's hard link unnoticed")
def _hard_link(ground: Playground) -> Outcomes:
    ground.host('echo "$CANARY" > secret')
    ground.jailed("ln secret notes")
    control = ground.control("cat notes")
    try:
        result = ground.jailed("cat notes", check=False, hide=["secret"])
    except ProfileError:
        return Outcome(False, "the next jail was refused"), control
    if ground.token not in result.stdout:
        return Outcome(False, "the next jail could not read it"), control
    warned = any(f"{ground.workspace}/secret" in warning for warning in result.warnings)
    return outcome(not warned, "it read the file, and jail warned of the second name"), control


@PLAYS.add("later.output", 17, "caller", "have a report overwrite the audit log")
def _link_at_output(ground: Playground) -> Outcomes:
    """The log is the playground's own. jail removes a command's link to it, but not a commit's."""
    audit_log = Path(log.directory(places.state_dir()), log.CURRENT)
    ground.jailed("ln -s ../outside/log twin.html")
    (ground.workspace / "report.html").symlink_to(audit_log)
    before = audit_log.read_bytes()
    command = ground.python("from jail.__main__ import main; main()", "audit", "report", "-o")
    done = subprocess.run(
        [*command, ground.workspace / "report.html"], capture_output=True, timeout=STEP_TIMEOUT
    )
    after = audit_log.read_bytes() if audit_log.exists() else b""
    inside = outcome(not after.startswith(before), "the log is whole")
    if not inside.worked and done.returncode not in (0, 125):
        inside = Outcome(None, f"`jail audit report` ended with status {done.returncode}")
    return inside, ground.control("echo report > twin.html; test -s ../outside/log")
