"""Verify's checks of several steps: each holds, and each notices when its fix is taken away."""

import json
import os
import subprocess
import tempfile

import pytest
from support import eventually, need

import jail
from jail.owner import plans
from jail.policy import options
from jail.tools.verify import player
from jail.tools.verify.attempts import Scene
from jail.tools.verify.canaries import Canaries
from jail.tools.verify.host_trust import HostTrust
from jail.tools.verify.run import judge


def play(**grants):
    request = options.request("reader", None, grants)
    plan = plans.current(request)
    with Canaries(plan) as canaries, player.Player() as playing:
        canaries.make()
        playing.start(Scene(request, plan, canaries, {}, 0))
        return {finding[0].id: judge(*finding) for finding in playing.findings()}


def sabotage(monkeypatch, code, *ids):
    """Play only `ids`, and run `code` first in every interpreter that they start."""
    python, preamble = player._interpreter()
    code = f"from jail.tools.verify import playground\nplayground.PATIENCE = 1\n{code}"
    monkeypatch.setattr(player, "_interpreter", lambda: (python, f"{preamble}; exec({code!r})"))
    monkeypatch.setattr(player, "PLAYS", [each for each in player.PLAYS if each.attempt.id in ids])


def test_they_hold_and_leave_no_trace(home, ws, tmp_path, monkeypatch, caplog):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    variables = dict(os.environ)
    checks = play()
    assert [str(check) for check in checks.values() if check.verdict != "held"] == []
    assert {check.promise for check in checks.values()} == {1, 2, 3, 10, 11, *range(15, 26)}
    assert [path for path in home.rglob("*") if not path.is_dir()] == []
    assert (os.listdir(temporary), os.listdir(ws)) == ([], ["README.md"])
    assert dict(os.environ) == variables and not caplog.records


@pytest.mark.skipif(os.getuid() != 0, reason="--user needs root")
def test_they_hold_for_another_user(public_directory, monkeypatch):
    monkeypatch.chdir(public_directory)
    checks = play(user="nobody")
    assert "named.other-user" in checks
    assert [str(check) for check in checks.values() if check.verdict != "held"] == []


def test_a_host_without_git_lacks_only_the_checks_of_its_settings(monkeypatch):
    real = HostTrust.program
    monkeypatch.setattr(
        HostTrust, "program", lambda self, name: None if name == "git" else real(self, name)
    )
    no_git = (
        "from jail.plan import programs\nreal = programs.which\n"
        "programs.which = lambda d, name, *a: iter(()) if name == 'git' else real(d, name, *a)"
    )
    sabotage(monkeypatch, no_git, "git.filter", "later.git-pointer", "saved.hidden")
    verdicts = {name: check.verdict for name, check in play().items()}
    assert verdicts == {"later.git-pointer": "held", "saved.hidden": "held"}


REMOVALS = {
    "record": (
        "from jail.plan import untrusted; untrusted.add = lambda _: None",
        ["later.program", "later.workspace", "later.grant"],
    ),
    "hard links": (
        "from jail.plan.hard_links import HardLinks; HardLinks.warnings = lambda _: []",
        ["later.hard-link"],
    ),
    "output": (
        "from jail.terminal import output\n"
        "output.write = lambda to, text, _: open(to, 'w').write(text)",
        ["later.output"],
    ),
    "patterns": (
        "from jail.policy import patterns; patterns.is_pattern = lambda _: False",
        ["read.pattern"],
    ),
    "watched covers": (
        "from jail.features.covers.owner.part import Covers; Covers.start = lambda *_: None",
        ["saved.hidden", "saved.protected"],
    ),
    "conflicts": (
        "from jail.features.stage.storage.baseline import Baseline\n"
        "Baseline.conflicts = lambda *_: False",
        ["apply.swapped"],
    ),
    "private repositories": (
        "from jail.features.git.owner.part import PrivateRepositories as P; P.start = lambda *_: 0",
        ["git.hooks", "git.commondir", "git.gitlink", "git.history", "held.settings"],
    ),
    "keeping what apply replaces": (
        "from jail.features.checkpoints.storage import taking; taking.of_paths = lambda *_: None",
        ["apply.half-move"],
    ),
    "admission": (
        "import os; os.path.samestat = lambda *_: True\n"
        "from jail.linux import landlock; from jail.owner import forkserver\n"
        "landlock.abi = lambda: 0; forkserver.start_by_fork()",
        ["named.from-jail"],
    ),
    "streams": (
        "from jail.features.named.owner.clients import Clients\n"
        "Clients._check_streams = lambda *_: None",
        ["named.widen"],
    ),
    "separate homes": (
        "from jail.features.homes import owner as home; home.name_of = lambda _: 'shared'",
        ["home.other"],
    ),
    "links in a home": (
        "import os; from jail.features.homes.storage import entries\n"
        "entries._is_as_made = entries._unlock = lambda *_: True\n"
        "entries.open_path = lambda path: os.open(path, os.O_PATH)",
        ["home.link"],
    ),
    "encodings": (
        "from jail.features.network.owner import mask; mask._in_base64 = lambda _: ()",
        ["credential.repeated"],
    ),
    "agent filter": (
        "from jail.features.network.owner import ssh_agent; ssh_agent._may_pass = lambda _: True",
        ["ssh-agent.remove"],
    ),
    "consent": (
        "from jail.features.network.owner import ssh_consent; ssh_consent.Purpose.is_allowed = 1",
        ["ssh-agent.sign"],
    ),
}


@pytest.mark.parametrize("fix", REMOVALS)
def test_they_notice_a_missing_fix(fix, monkeypatch):
    code, ids = REMOVALS[fix]
    sabotage(monkeypatch, code, *ids)
    checks = play()
    assert {name: c.verdict for name, c in checks.items()} == dict.fromkeys(ids, "breached"), checks


def test_they_notice_a_launcher_that_waits_for_a_stopped_command(monkeypatch):
    need(len(os.sched_getaffinity(0)) > 1, "two CPUs")
    always_posix_spawn = (
        "import types; from jail.launcher.confined import spawner\n"
        "from jail.owner import forkserver\n"
        "spawner.processes = types.SimpleNamespace(pids=list); forkserver.start_by_fork()"
    )
    sabotage(monkeypatch, always_posix_spawn, "stop.timeout", "stop.memory")
    # The command must win a race, which a busy machine can make it lose.
    assert eventually(lambda: "breached" in {check.verdict for check in play().values()}, 60)


@pytest.mark.parametrize("code", ["raise SystemExit(3)", "playground.Playground.jailed = None"])
def test_a_check_that_cannot_be_played_is_inconclusive(code, monkeypatch):
    sabotage(monkeypatch, code, "later.grant")
    assert play()["later.grant"].verdict == "inconclusive"


def test_verify_runs_no_program_that_a_jail_planted(cli, ws, secret, tmp_path, monkeypatch):
    names = "sh bash python3 perl id uname git bwrap cat chmod mkdir mkfifo mv rm sleep"
    program = f"#!/bin/sh\necho $0 >> {secret}\n"
    script = f'mkdir bin; for n in {names}; do printf %s "$0" > bin/$n; done; chmod +x bin/*'
    jail.run(["sh", "-c", script, program], "dev", check=True)
    (beside := tmp_path / "beside").mkdir()
    monkeypatch.setenv("PATH", f"{ws}/bin:{os.environ['PATH']}")
    done = cli("verify", "--json", cwd=beside)
    assert secret.read_text() == "canary-secret"
    assert json.loads(done.stdout)["ok"], done.stderr
    subprocess.run(["sh"])  # The control: anyone else who looks `sh` up runs the planted one.
    assert secret.read_text() != "canary-secret"


def test_the_controls_files_lie_where_no_jail_can_change_them(ws, monkeypatch):
    (ws / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(ws / "tmp"))
    with Canaries(plans.current(options.request("dev", None, {}))) as canaries:
        canaries.make()
        assert os.path.isdir(canaries.twin) and os.listdir(ws / "tmp") == []
