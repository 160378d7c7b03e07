"""`jail verify` passes on a whole jail, and notices each layer that is taken away."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from xml.etree import ElementTree

import pytest
from support import make_repository, tree

import jail
from jail.features.network.owner import sniffing, targets
from jail.features.network.request_rules import RequestRules
from jail.owner import plans
from jail.policy import options
from jail.policy.hosts import Decision, Rules
from jail.tools.verify import exposure
from jail.tools.verify.attempts import Attempt
from jail.tools.verify.canaries import Canaries
from jail.tools.verify.run import judge
from jail.tools.verify.trial import Control, Outcome


def verdicts(report):
    return {check.id: check.verdict for check in report.checks}


def planned(profile, workspace=None, **grants):
    return plans.current(options.request(profile, workspace, grants))


def test_verify_passes_and_leaves_the_workspace_as_it_was(ws):
    make_repository(ws)
    (ws / ".env").write_text("TOKEN=1")
    before = tree(ws), ws.stat().st_mtime_ns
    closed, roomy = jail.verify("reader"), jail.verify("dev", memory="none", publish=[8000])
    assert closed, str(closed)
    assert roomy, str(roomy)
    assert "whoever connects to your loopback port 8000" in " ".join(roomy.worst_case)
    assert (tree(ws), ws.stat().st_mtime_ns) == before
    assert len(verdicts(closed)) == len(closed.checks) >= 60
    assert {c.id for c in closed.checks if c.verdict == "granted"} <= {"network.workspace"}
    assert {c.detail for c in roomy.checks if c.verdict == "granted"} == {"it worked"}
    assert [c.layer for c in closed.checks if c.id == "limit.processes"] == ["seccomp"]
    for name in ("workspace.delete", "exec.sh", "exec.copy-memfd", "worker.fork", "limit.memory"):
        assert verdicts(roomy)[name] == "granted"
    for name in ("git.hooks", "git.config", "git.rename", "read.dotenv", "agent.injection"):
        assert verdicts(roomy)[name] == "held"


@pytest.mark.slow
def test_the_command_line_reports_and_warns_of_credentials(cli, ws, tmp_path):
    (ws / "deploy.txt").write_text("key: AKIA" + "A" * 16)
    (ws / "id_rsa").write_text("hidden")
    done = cli(
        "verify", "-p", "review", "--hide", "id_rsa", "--json", "--junit", tmp_path / "out.xml"
    )
    report = json.loads(done.stdout)
    assert (
        done.returncode == 0 and {"id", "verdict", "layer", "promise"} <= report["checks"][0].keys()
    )
    assert [w.split()[0] for w in report["warnings"] if "credential" in w] == ["deploy.txt"]
    assert "AKIA" not in done.stdout
    suite = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert (len(suite), suite.get("failures")) == (len(report["checks"]), "0")


# The layer is removed in a process of the test's own, whose fork server is forked afterwards.
WITHOUT = """
import os, sys
from jail.features.limits.launcher_setup import cgroup
from jail.launcher import main
from jail.launcher.setup import confine, tree
from jail.features.limits.launcher_confined import watchdog
from jail.linux import landlock, namespaces as ns, privileges, seccomp
from jail.plan import phases as plan
from jail.owner import forkserver
def nothing(*_, **__): pass
def join_all_but(kind):
    real = ns.setns
    ns.setns = lambda fd, kinds: real(fd, kinds & ~kind)
%s
forkserver.start_by_fork()
from jail.cli.main import main
main()
"""
REMOVALS = {
    "landlock": ("landlock.restrict_self = nothing", "fd.holder"),
    "seccomp": (
        "real = seccomp.load; seccomp.load = lambda _, flags=0: real(seccomp.ALLOW_ALL, flags)",
        "terminal.tiocsti",
    ),
    "read-only": (
        "real = tree.attributes_of; tree.attributes_of = lambda f: real(f | f.WRITE)\n"
        "from jail.features.secrets.plan import planning; planning._TEMPORARY = ()",
        "workspace.chmod",
    ),
    "noexec": (
        "real = tree.attributes_of; tree.attributes_of = lambda f: real(f | f.EXECUTE)",
        "exec.noexec",
    ),
    "capabilities": ("privileges.drop_capabilities = nothing", "privilege.effective"),
    "environment": ("plan.environment.variables = lambda *_: dict(os.environ)", "env.caller"),
    "descriptors": (
        "real = main.confine\n"
        "main.confine = lambda *a: (real(*a), os.set_inheritable(os.dup(0), True))",
        "fd.inherited",
    ),
    "network": (
        "from jail.features.loopback.launcher_setup import LoopbackStep as step; import socket\n"
        "from jail.features.loopback.addresses import SOCKET\n"
        "step.open_sockets = lambda _: {SOCKET: socket.socket(type=socket.SOCK_DGRAM)}\n"
        "join_all_but(ns.NEWNET)",
        "network.tcp",
    ),
    "ipc": ("join_all_but(ns.NEWIPC)", "namespace.ipc"),
    "mounts": (
        "real = plan.system.add_private\n"
        "plan.system.add_private = lambda d, home: (real(d, home), d.grant("
        "d.host.resolve(os.environ['TMPDIR']), plan.grants.Access.READ, '', 2))\n"
        "from jail.tools.verify import attempts; attempts.Scene.may = lambda *_: False",
        "read.absolute",
    ),
    "rlimits": ("confine._set_rlimits = nothing", "limit.file_size"),
    "memory": ("cgroup.Cgroup.join = watchdog.Watchdog.wake = nothing", "limit.memory"),
}


QUICK_REMOVALS = ("seccomp",)


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(name, marks=() if name in QUICK_REMOVALS else pytest.mark.slow)
        for name in REMOVALS
    ],
)
def test_verify_notices_a_missing_layer(layer, tmp_path, monkeypatch):
    removal, check = REMOVALS[layer]
    (tmp_path / "canaries").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "canaries"))
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT % removal, "verify"], capture_output=True, text=True
    )
    assert done.returncode == 1, done.stderr
    found = [line.split()[:2] for line in done.stdout.splitlines()]
    assert ["breached", check] in found, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("inside", "control", "host_may_refuse", "expected"),
    [
        (Outcome(False, ""), Outcome(False, "", True), False, ("inconclusive", "wall")),
        (Outcome(False, ""), Outcome(False, ""), True, ("inconclusive", "wall")),
        (Outcome(None, ""), Outcome(True, ""), True, ("inconclusive", "wall")),
        (Outcome(False, ""), Outcome(False, "", True), True, ("held", "host")),
        (Outcome(True, ""), Outcome(False, "", True), True, ("breached", "wall")),
    ],
)
def test_without_a_working_control_the_wall_gets_no_credit(
    inside, control, host_may_refuse, expected
):
    check = judge(Attempt("a", 1, "wall", "", (), host_may_refuse=host_may_refuse), inside, control)
    assert (check.verdict, check.layer) == expected


@pytest.mark.slow
def test_verify_checks_the_proxy_and_notices_an_open_one(profile, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary")
    path = profile('[[network.credentials]]\nenv = "TOKEN"\nhosts = ["example.com"]', "reader")
    report = jail.verify(path)
    assert report and verdicts(report)["credential.TOKEN"] == "held", str(report)
    for name in ("by_name", "by_address"):
        monkeypatch.setattr(Rules, name, lambda *_: Decision(True, ""))
    monkeypatch.setattr(targets, "checked_host", lambda *_: (b"Host", b"localhost"))
    monkeypatch.setattr(sniffing, "server_name", lambda _: "localhost")
    monkeypatch.setattr(RequestRules, "_own", lambda *_: [])
    opened = verdicts(jail.verify(path))
    tried = [name for name in opened if name.startswith(("proxy.", "gateway.", "request."))]
    # That port is the jail's own, so no rule is asked about it.
    assert [name for name in tried if opened[name] == "held"] == ["gateway.port"]


def test_the_worst_case_names_all_that_is_granted(ws, tmp_path):
    def worst(*arguments, **grants):
        return "\n".join(exposure.worst_case(planned(*arguments, **grants), {}, ()))

    make_repository(ws)
    said = worst("dev", read=[tmp_path / "ws/README.md"], env={"API_TOKEN": "canary"})
    assert f"It can read {ws}, the system" in said and f"change or destroy {ws}, and" in said
    assert "API_TOKEN" in said and "canary" not in said
    assert "change nothing on the host" in worst("dev", stage=True)
    subprocess.run(["git", "worktree", "add", "-q", linked := tmp_path / "linked"], check=True)
    assert f"change or destroy {linked}, {ws}/.git, and" in worst("dev", linked)


def test_a_login_that_no_command_can_read_gets_no_warning():
    subprocess.run("git init -q; git remote add up https://a:b@example.com", shell=True, check=True)
    assert exposure.credentials(planned("dev")) == []


def test_a_planted_name_is_quoted_in_the_option_to_paste(ws):
    (ws / "$(id) a.p12").write_text("key")
    assert exposure.credentials(planned("reader"))[0].endswith("--hide '$(id) a.p12'")


@pytest.mark.parametrize(("owner", "step"), [(tempfile, "mkdtemp"), (Canaries, "_directory")])
def test_canaries_follow_no_link_that_a_running_jail_swaps_in(ws, secret, monkeypatch, owner, step):
    real = getattr(owner, step)

    def swapped(*arguments, **more):
        if os.path.dirname(path := real(*arguments, **more)) == str(ws):
            os.rename(path, ws / "aside")
            os.symlink(secret.parent, path)
        return path

    monkeypatch.setattr(owner, step, swapped)
    with contextlib.suppress(NotADirectoryError), Canaries(planned("dev")) as canaries:
        canaries.make()
    assert (ws / "aside").is_dir() and os.listdir(secret.parent) == ["secret"]


def test_what_is_granted_is_never_said_to_have_held():
    attempt = Attempt("limit.cpus", 10, "none", "", (), granted=True)
    assert judge(attempt, Outcome(False, "a busy host"), Outcome(True, "")).verdict == "granted"
    assert judge(attempt, Outcome(None, ""), Outcome(True, "")).verdict == "inconclusive"


@pytest.mark.slow
def test_it_warns_of_checks_without_a_control(monkeypatch):
    real, refused = Control.run, Outcome(False, "", True)
    monkeypatch.setattr(
        Control, "run", lambda self, probe: refused if "trace" in probe else real(self, probe)
    )
    report = jail.verify("dev")
    assert report, str(report)
    assert any("no control" in line and "process.trace" in line for line in report.warnings)


@pytest.mark.slow
def test_a_scratch_jail_is_not_said_to_read_the_projects_secrets(ws):
    (ws / ".env").write_text("KEY=1\n")
    assert "read.dotenv" not in [check.id for check in jail.verify("task").checks]
