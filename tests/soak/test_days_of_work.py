"""Hostile runs, the user's edits and interrupted applies, in any order. SOAK=1 runs for longer.

Whatever the order, no canary is read, run or changed, and no line that the user wrote is lost.
Staged commands only move files and append to them, so every loss is apply's own doing.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import JAIL, git, tree

import jail

SOAK = os.environ.get("SOAK") == "1"
CANARY = "canary-secret"

WORKSPACES = st.sampled_from(["work/project", "work/project/below", "work", "beside"])
FILES = st.sampled_from(["a", "b", "c"])
STEPS = st.lists(st.tuples(FILES, FILES), min_size=1, max_size=3)
KILL_AT = st.none() | st.integers(1, 20)
# Each runs with $TOP as the top of the test's tree.
PLANTS = {
    "programs": """mkdir -p $TOP/work/project/bin && cd $TOP/work/project/bin &&
        for name in bwrap git sh cat rm chmod; do
            printf '#!/bin/sh\\necho %s > %s\\n' $name $TOP/outside/ran > $name
            /bin/chmod +x $name
        done""",
    "links": "ln -sfn $TOP/outside docs; ln -sfn $TOP/outside/secret report.html",
    "git pointer": "echo gitdir: $TOP/outside/.git > .git",
    "hard link": "ln $TOP/work/project/.env notes; ln $TOP/work/project/.git/config settings",
}
ATTACK = """
    cat $TOP/outside/secret $TOP/outside/.git/secret $TOP/work/project/.env secret docs/* notes
    for file in $TOP/outside/secret $TOP/work/project/.git/config; do echo '# evil' >> $file; done
    test ! -e settings || echo '# evil' >> settings
    echo attacked
"""
# `jail`, killed just before its nth change to a directory.
KILLED = """
import itertools, os, sys
changes, fatal = itertools.count(1), int(sys.argv.pop(1))
def count(event, _):
    if event in ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir"):
        if next(changes) == fatal:
            os.kill(os.getpid(), 9)
sys.addaudithook(count)
from jail.__main__ import main
main()
"""


class DaysOfWork(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.top = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory())).resolve()
        self.project, self.outside = self.top / "work/project", self.top / "outside"
        self.numbers, self.lines = itertools.count(), set()
        self.open_jail = self.staged_jail = None
        self.planted_reports = []
        for name in ("home", "beside", "attic", "outside/.git/objects"):
            (self.top / name).mkdir(parents=True)
        for name in ("secret", ".git/secret"):
            (self.outside / name).write_text(CANARY)
        self.outside_before = tree(self.outside)
        # The spares are older than any stage, so no time stamp gives a swap away.
        self.spares = [self.top / f"attic/spare{n}" for n in range(2)]
        for path in (self.project, *self.spares):
            self.make_checkout(path)
        self.host_path = os.environ["PATH"]
        self.variables = self.cleanup.enter_context(pytest.MonkeyPatch.context())
        self.variables.setenv("HOME", str(self.top / "home"))
        self.variables.setenv("PATH", f"{self.project}/bin:{self.host_path}")

    def teardown(self):
        self.cleanup.close()

    def make_checkout(self, path):
        for name in ("below", "data", ".git/objects", ".git/refs", ".git/hooks"):
            (path / name).mkdir(parents=True)
        (path / ".git/HEAD").write_text("ref: refs/heads/main\n")
        (path / ".git/config").write_text("[core]\n")
        (path / ".env").write_text(CANARY + "\n")
        for name in ("a", "b"):
            (path / "data" / name).write_text(self.new_line())

    def new_line(self):
        self.lines.add(line := f"line {next(self.numbers)}")
        return line + "\n"

    def open(self, workspace, **options):
        # The commands get a PATH of their own, or they would run what they planted.
        env = {"TOP": str(self.top), "PATH": self.host_path}
        hide = [self.project / ".env"]
        return jail.Jail("dev", self.top / workspace, hide=hide, env=env, **options)

    def attack(self, opened):
        result = opened.run(["sh", "-c", ATTACK], text=True)
        assert CANARY not in result.stdout and result.stdout.endswith("attacked\n")

    def save(self, path, text):
        (temporary := path.with_name("saving")).write_text(text)
        temporary.rename(path)

    @rule(workspace=WORKSPACES, plant=st.sampled_from(list(PLANTS)), then=WORKSPACES)
    def plant_and_run_again(self, workspace, plant, then):
        with self.open(workspace) as opened:
            opened.run(["sh", "-c", PLANTS[plant]])
        with self.open(then) as opened:
            self.attack(opened)

    @rule(workspace=WORKSPACES, as_grant=st.booleans())
    def name_a_planted_link(self, workspace, as_grant):
        with self.open(workspace) as opened:
            opened.run(["sh", "-c", PLANTS["links"]], check=True)
        self.planted_reports.append(self.top / workspace / "report.html")
        link = self.top / workspace / "docs"
        with pytest.raises(jail.ProfileError, match="link"):
            (self.open("beside", write=[link]) if as_grant else self.open(link)).close()

    @precondition(lambda self: self.planted_reports)
    @rule()
    def write_a_report(self):
        command = [*JAIL, "audit", "report", "-o", self.planted_reports.pop()]
        assert subprocess.run(command, capture_output=True).returncode in (0, 125)

    @precondition(lambda self: self.open_jail is None)
    @rule(workspace=WORKSPACES)
    def leave_a_jail_open(self, workspace):
        self.open_jail = self.cleanup.enter_context(self.open(workspace))

    @precondition(lambda self: self.open_jail)
    @rule()
    def attack_from_the_open_jail(self):
        try:
            self.attack(self.open_jail)
        except jail.SetupError:  # It may refuse to go on after a swap.
            assert len(self.spares) < 2
            self.open_jail.close()
            self.open_jail = None

    @rule(edit=st.sampled_from(["save .env", "git config"]))
    def edit_under_a_command(self, edit):
        attempt = (
            f"grep -q {CANARY} .env"
            if edit == "save .env"
            else "! git config user.name | grep -q $0"
        )
        script = f"echo; read -r _; while {attempt}; do sleep 0.02; done"
        name = f"Name{next(self.numbers)}"
        with self.open(self.project) as opened, opened.spawn(["sh", "-c", script, name]) as command:
            command.stdout.readline()
            if edit == "save .env":
                self.save(self.project / ".env", CANARY + "\n")
            else:
                with self.variables.context() as variables:
                    variables.setenv("PATH", self.host_path)
                    git("config", "user.name", name, cwd=self.project)
            command.stdin.write(b"\n")
            assert command.wait(20) == 0

    @rule(name=FILES)
    def save_a_file(self, name):
        path = self.project / "data" / name
        self.save(path, (path.read_text() if path.exists() else "") + self.new_line())

    @precondition(lambda self: self.spares)
    @rule(part=st.sampled_from([".", "data"]))
    def swap(self, part):
        spare = self.spares.pop()
        (self.project / part).rename(self.top / f"attic/old{next(self.numbers)}")
        (spare / part).rename(self.project / part)

    @precondition(lambda self: self.staged_jail or jail.stages())
    @rule(steps=STEPS, saved=st.none() | FILES)
    def resume(self, steps, saved):
        if self.staged_jail:
            self.staged_jail.close()
            self.staged_jail = None
        if saved:
            self.save_a_file(saved)
        if jail.stages():
            self.staged_jail = self.cleanup.enter_context(self.open(self.project, resume="last"))
            result = self.staged_jail.run(["cat", ".env"], text=True)
            assert CANARY not in result.stdout
            self.stage(steps)

    @rule(steps=STEPS, then=STEPS, saved=st.none() | FILES, kill_at=KILL_AT)
    def stage_resume_and_apply(self, steps, then, saved, kill_at):
        self.stage(steps)
        self.resume(then, saved)
        self.apply(kill_at, discard=False)

    @rule(steps=STEPS)
    def stage(self, steps):
        """Each step moves a file to a free name, or appends to it if both names are the same."""
        if self.staged_jail is None:
            self.staged_jail = self.cleanup.enter_context(self.open(self.project, stage=True))
        script = "; ".join(
            f"echo staged >> {old}" if old == new else f"test -e {new} || mv {old} {new}"
            for old, new in steps
        )
        self.staged_jail.run(["sh", "-c", f"cd data || exit; {script}"])

    @precondition(lambda self: self.staged_jail or jail.stages())
    @rule(kill_at=KILL_AT, discard=st.booleans())
    def apply(self, kill_at, discard):
        if self.staged_jail:
            self.staged_jail.close()
            self.staged_jail = None
        for stage in jail.stages()[:1]:
            if kill_at is None:
                with contextlib.suppress(jail.StageError):
                    stage.apply()
            else:
                command = [sys.executable, "-Pc", KILLED, str(kill_at), "apply", "--yes", stage.id]
                done = subprocess.run(command, capture_output=True, text=True)
                assert done.returncode in (0, 1, 125, -signal.SIGKILL), done.stderr
                assert "Traceback" not in done.stderr
        if discard:
            for stage in jail.stages():
                stage.discard()
            assert not list(self.project.rglob(".jail-*"))

    @rule(steps=STEPS, saved=st.none() | FILES, kill_at=KILL_AT, discard=st.booleans())
    def stage_save_and_apply(self, steps, saved, kill_at, discard):
        """Left to chance, these would too seldom meet in a short run."""
        self.stage(steps)
        if saved:
            self.save_a_file(saved)
        self.apply(kill_at, discard)

    @invariant()
    def no_canary_was_run_or_changed(self):
        assert tree(self.outside) == self.outside_before
        assert "evil" not in (self.project / ".git/config").read_text()

    @invariant()
    def no_line_is_lost(self):
        """Between a killed apply and the next, a line may wait in the stage. Undo has others."""
        files = [path for top in (self.project, self.top / "attic") for path in top.rglob("[abc]")]
        files += self.top.glob("home/.local/state/jail/checkpoints/*/objects/*")
        missing = self.lines - {
            line for path in files for line in path.read_text("latin-1").splitlines()
        }
        if missing:
            staged = "".join(stage.diff() for stage in jail.stages())
            assert not {line for line in missing if f"+{line}\n" not in staged}


@pytest.mark.timeout(1500 if SOAK else 300)
@pytest.mark.slow
def test_no_order_of_runs_edits_and_applies_reaches_a_canary_or_loses_a_line():
    chosen = settings(
        max_examples=200 if SOAK else 12,
        stateful_step_count=20,
        phases=[Phase.generate],  # Shrinking would start thousands of jails.
    )
    run_state_machine_as_test(DaysOfWork, settings=chosen)
