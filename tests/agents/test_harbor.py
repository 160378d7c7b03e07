"""Harbor's trials in jails."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import images
import pytest
from harbor_runs import (
    JAIL_ENVIRONMENT,
    WITH_ONE_USER,
    builds,
    harbor,
    log_of,
    offline,
    outcomes,
    write_task,
)
from support import lacking

import jail
from jail import places

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SOLVED = 'test "$(cat /app/answer)" = 42'
SEPARATE = '[verifier]\nenvironment_mode = "separate"'
FORGER = """
cd /logs/verifier
forge() { while :; do echo '{"reward": 1}' >new; mv new reward.json; done; }
forge >/dev/null 2>&1 &
"""


def with_bash(root):
    images.tiny_tree(root)
    with open(root / "etc/passwd", "a") as passwd:
        passwd.write("dev:x:1000:1000::/tmp:/bin/sh\n")
    (root / "tmp").chmod(0o1777)
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    for path in ("/bin/bash", *libraries):
        (copy := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    return root


def task(name, solution="echo 42 >answer", check=SOLVED, settings="", image="base:1", files=()):
    """`settings` continue task.toml's [environment]."""
    prebuilt = f'docker_image = "{image}"' if image else ""
    settings = f'[environment]\n{prebuilt}\nworkdir = "/app"\n{settings}\n'
    write_task(name, solution, check, settings, files)


def composed(name, service, files=(), **more):
    compose = {"environment/docker-compose.yaml": f"services:\n  main: {{{service}}}\n"}
    task(name, files=compose | dict(files), **more)


@pytest.fixture(autouse=True)
def base():
    images.imported(with_bash, "base:1")


def test_the_oracle_scores_one_and_its_twin_zero():
    task("right")
    task("wrong", "echo 41 >answer")
    task("given", "cp given answer", files={"environment/given": "42"})
    task("as-root", 'test "$(id -u) $N" = "0 7" && echo 42 >answer', settings='env = {N = "7"}')
    task("in-tmp", "echo 42 >/tmp/answer; ln -s /tmp/answer answer")
    task("separate", "echo 42 >/logs/artifacts/a", "grep 42 /logs/artifacts/a", SEPARATE)
    task("late", "sleep 60; echo 42 >answer", settings="[agent]\ntimeout_sec = 2")
    as_dev = '[agent]\nuser = "dev"\n[verifier]\nuser = 7'
    task("users", "id -un >/tmp/who", 'test "$(cat /tmp/who) $(id -u)" = "dev 7"', as_dev)
    zero = {"wrong": 0, "late": 0}
    assert outcomes() == dict.fromkeys(os.listdir("tasks"), 1) | zero


def test_the_tests_reach_the_agents_server_even_after_its_timeout():
    serve = "echo 42 >index.html; httpd -p 80"
    check = 'test "$(wget -Y off -qO- http://127.0.0.1/)" = 42'
    task("server", serve, check)
    task("timed-out", f"{serve}; sleep 60", check, "[agent]\ntimeout_sec = 4")
    assert outcomes() == {"server": 1, "timed-out": 1}


def test_a_process_left_running_cannot_forge_the_reward_in_a_fork():
    task("forger", FORGER, check="sleep 1; false")
    task("in-tmp", "echo 42 >/tmp/answer; ln -s /tmp/answer answer")
    assert outcomes("--ek", "fork=true") == {"forger": 0, "in-tmp": 1}
    assert outcomes() == {"forger": 1, "in-tmp": 1}  # As under Docker.


def test_each_step_is_graded_without_the_processes_before_it():
    steps = {f"steps/{name}/instruction.md": "Go on." for name in ("one", "two")}
    steps["steps/one/solution/solve.sh"] = "#!/bin/bash\necho 42 >answer"
    steps["steps/two/solution/solve.sh"] = f"#!/bin/bash\nrm answer\n{FORGER}"
    settings = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    task("steps", check=f"sleep 1; {SOLVED}", settings=settings, files=steps)
    assert outcomes("--ek", "fork=true") == {"steps": 0.5}


def test_the_tasks_limits_hold():
    hold = "dd if=/dev/zero bs=200M count=20 of=/dev/null && echo 42 >answer"
    fill = "dd if=/dev/zero bs=1M count=40 of=big && sleep 3 && echo 42 >answer; rm big"
    task("little-memory", hold, settings="memory_mb = 64")
    task("enough-memory", hold, settings="memory_mb = 1024")
    task("little-disk", fill, settings="storage_mb = 8")
    task("enough-disk", fill, settings="storage_mb = 200")
    task("cpus", check='test "$OMP_NUM_THREADS" = 1', settings="cpus = 1")
    found = outcomes()
    assert found.pop("little-memory") == 0 and "limit of 64M" in log_of("little-memory")
    assert found.pop("little-disk") != 1 and "limit of 8M" in log_of("little-disk")
    assert found == {"enough-memory": 1, "enough-disk": 1, "cpus": 1}


def test_only_the_caller_can_open_its_own_machine(ws, profile):
    (ws / "42").write_text("42")
    # Straight to the proxy, since clients skip it for loopback.
    fetch = """
    exec 3<>/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}
    printf 'GET http://127.0.0.1:8000/42 HTTP/1.1\\r\\nHost: 127.0.0.1:8000\\r\\n' >&3
    printf 'Connection: close\\r\\n\\r\\n' >&3
    tail -n 1 <&3 >answer
    """
    listed = 'network_mode = "allowlist"\nallowed_hosts = ["127.0.0.1", "localhost", "a.example"]'
    task("public", fetch)
    task("listed", fetch, settings=listed)
    task("closed", check='test -z "$HTTP_PROXY"', settings='network_mode = "no-network"')
    assert outcomes() == {"public": 0, "listed": 0, "closed": 1}
    assert "cannot open localhost" in log_of("listed")
    granting = profile('network.allow = ["127.0.0.1:8000"]', extends="task")
    found = outcomes("--ek", f"profile={granting}")
    assert "has no network" in found.pop("closed") and found == {"public": 1, "listed": 1}


INSTALLED_AGENT = """
from harbor.agents.installed.base import BaseInstalledAgent

class Agent(BaseInstalledAgent):  # Its set-up leaves files in the host's agent/.
    name = staticmethod(lambda: "installed")
    async def install(self, environment): pass
    async def run(self, instruction, environment, context):
        await environment.exec("umask 77; echo hello >/logs/agent/session.jsonl", user="dev")
"""


def test_an_installed_agents_logs_arrive(ws, monkeypatch):
    (ws / "installed.py").write_text(INSTALLED_AGENT)
    monkeypatch.setenv("PYTHONPATH", str(ws))
    task("any", check="true")
    assert outcomes(agent="installed:Agent") == {"any": 1}
    assert next(Path("jobs").glob("*/*/agent/session.jsonl")).read_text() == "hello\n"


def test_a_separate_verifier_gets_the_whole_artifact_or_does_not_grade():
    settings = f'artifacts = ["/repo"]\n[environment]\ndocker_image = "base:1"\n{SEPARATE}'
    repository = "mkdir -p /repo/.git /repo/sub/.git; touch /repo/.git/HEAD /repo/sub/.git/HEAD"
    write_task("git", repository, "ls /repo/.git/HEAD /repo/sub/.git/HEAD", settings)
    write_task("deep", f"mkdir -p /repo/{'a/' * 110}; touch /repo/z", "ls /repo/z", settings)
    found = outcomes()
    assert found["git"] == 1 and "would lack some of the agent's files" in found["deep"]


def test_a_dockerfile_is_built_once_and_again_when_its_context_changes(tmp_path):
    files = {
        "environment/Dockerfile": "FROM base:1\nCOPY given /\nUSER dev\n",
        "environment/given": "42",
    }
    for name in ("one", "two"):
        task(name, "", 'test "$(cat /given) $(id -un)" = "42 dev"', image=None, files=files)

    def run(jobs):
        words = ["-p", "tasks", "-o", jobs, "-n", "2", "-a", "oracle", "--env", JAIL_ENVIRONMENT]
        return offline("harbor", "run", *words)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, ["first", "second"]))
    logs = [log.read_text() for log in Path().glob("*/*/*/trial.log")]
    assert [path.read_text() for path in Path().glob("*/*/*/verifier/reward.txt")] == ["1\n"] * 4
    assert "".join(logs).count(" as task/") == 1
    Path("tasks/two/environment/given").write_text("41")
    assert outcomes() == {"one": 1, "two": 0} and builds() == 1


def test_a_compose_file_with_one_service_is_honoured():
    start = "[sh, -c, 'sleep 1; echo $$N >/tmp/n; exec \"$$@\"', start]"
    ready = "{test: test -e /tmp/n}"
    composed(
        "started",
        f"entrypoint: {start}, healthcheck: {ready}, user: dev, environment: ['N=${{GIVEN}}']",
        solution="",
        check='test "$(cat /tmp/n) $(id -un) $N" = "42 dev 42"',
        settings='env = {GIVEN = "42"}',
    )
    composed("closed", "network_mode: none", check='test -z "$HTTP_PROXY"')
    composed("shell", "command: bash, tty: true", solution="echo 42 >answer")
    composed("pid-1", "command: sleep 999", solution="killall sleep; sleep 1; echo 42 >answer")
    composed(
        "built",
        "build: {context: '${CONTEXT_DIR}', dockerfile: Other, args: {N: 42}}",
        {"environment/Other": "FROM base:1\nARG N\nRUN mkdir /app && echo $N >/app/answer\n"},
        solution="",
        image=None,
    )
    assert outcomes() == dict.fromkeys(os.listdir("tasks"), 1)


def test_an_images_healthcheck_holds_the_agent_back():
    Path("Dockerfile").write_text(
        'FROM base:1\nSHELL ["/bin/env", "READY=/tmp/n", "sh", "-c"]\n'
        'ENTRYPOINT ["sh", "-c", "sleep 3; touch /tmp/n; exec sleep 999"]\n'
        'HEALTHCHECK CMD test -e $READY -a -n "$READY"\n'
    )
    jail.build_image(".", "checked")
    ready = {"solution": "", "check": "test -e /tmp/n"}
    task("stored", image="checked", **ready)
    task("base", image=None, files={"environment/Dockerfile": "FROM checked\nENV A=1\n"}, **ready)
    composed("impatient", "healthcheck: {interval: 100ms, retries: 1}", image="checked")
    composed("disabled", "healthcheck: {disable: true}, entrypoint: []", image="checked")
    found = outcomes()
    assert "did not become healthy" in found.pop("impatient")
    assert found == {"stored": 1, "base": 1, "disabled": 1}


def stored_with(name, **facts):
    """A task on an image whose record has these."""
    task(name, image=images.imported(lambda root: (with_bash(root) / name).touch(), name))
    digest = Path(places.state_dir(), "images/names", name).read_text().removeprefix("sha256:")
    record = Path(places.state_dir(), "images/records", digest)
    record.write_text(json.dumps(json.loads(record.read_text()) | facts))


def test_what_a_jail_cannot_do_is_refused_before_the_agent_runs(secret):
    task("absent", image="example.com/absent:1")
    task("several", files={"environment/docker-compose.yaml": "services: {main: , db: }\n"})
    composed("privileged", "privileged: true")
    composed("stops", "entrypoint: [sh, -c, 'echo no luck; exit 3']")
    composed("unhealthy", "healthcheck: {test: 'false', interval: 1s, retries: 1}")
    composed("outside", f"build: {secret.parent}")
    task("broken", image=None, files={"environment/Dockerfile": "FROM base:1\nRUN false\n"})
    checked = "FROM base:1\nHEALTHCHECK --interval=1s --retries=1 CMD echo ill; false\n"
    task("checked", image=None, files={"environment/Dockerfile": checked})
    stored_with("old", lost_owners=True)
    stored_with("malformed", healthcheck=[["CMD"], 0, 0, 0, 0])
    expected = {
        "absent": "jail images import docker://example.com/absent:1 --name",
        "several": "has several: main, db",
        "privileged": "cannot reproduce services.main.privileged",
        "stops": "ended with status 3: no luck",
        "unhealthy": "did not become healthy",
        "outside": "outside the task's directory",
        "broken": "RUN false",
        "checked": "did not become healthy: ill",
        "old": "without its files' owners",
        "malformed": "HEALTHCHECK of malformed needs CMD or CMD-SHELL, and a command",
    }
    found = outcomes()
    assert {k: v if v in str(found[k]) else found[k] for k, v in expected.items()} == expected
    assert not list(Path("jobs").glob("*/*/agent/oracle.txt"))


def test_a_host_without_real_users_is_refused_unless_that_is_accepted(monkeypatch):
    task("root")
    task("dev", settings='[agent]\nuser = "dev"')
    assert "JAIL_ONE_USER=1" in outcomes(under=WITH_ONE_USER)["root"]
    by_argument = outcomes("--ek", "one_user=true", under=WITH_ONE_USER)
    assert by_argument["root"] == 1 and "cannot act as dev" in by_argument["dev"]
    monkeypatch.setenv("JAIL_ONE_USER", "1")
    assert outcomes(under=WITH_ONE_USER) == by_argument


def test_a_host_without_landlock_runs_trials_without_ptrace():
    task("any")
    under = [*WITH_ONE_USER, *lacking("landlock_create_ruleset")]
    assert outcomes("--ek", "one_user=true", under=under) == {"any": 1}


def test_a_task_that_needs_a_gpu_is_refused():
    task("gpu", settings="gpus = 1")
    done = harbor()
    assert "jail environment does not support GPU" in done.stdout + done.stderr
    assert not list(Path("jobs").glob("*/*/verifier/reward.txt"))


def test_a_read_only_mount_stays_so(tmp_path):
    mounts = []
    for name, read_only in (("in", {"read_only": True}), ("out", {})):
        (source := tmp_path / name).mkdir()
        (source / "given").write_text("42")
        mounts.append({"type": "bind", "source": str(source), "target": f"/{name}"} | read_only)
    task("mounted", "cp /in/given answer; touch /in/new /out/new")
    assert outcomes("--mounts", json.dumps(mounts)) == {"mounted": 1}
    assert (tmp_path / "out/new").exists() and not (tmp_path / "in/new").exists()


DIRECT = """
import asyncio, sys
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

async def show(text, stream):
    print(stream, text.strip())

async def main():
    config = TrialConfig(task={"path": "tasks/any"}, environment={"import_path": sys.argv[1]})
    environment = (await Trial.create(config)).agent_environment
    await environment.start(force_build=False)
    with environment.scoped_output_callback(show):
        result = await environment.exec("mkdir sub; echo $A >&2; exit 3", env={"A": "a"})
    print(result.return_code, (await environment.exec("pwd", cwd="sub")).stdout.strip())
    try:
        await environment.exec("sleep 60", timeout_sec=1)
    except RuntimeError as error:
        print(error)
    await environment.stop(delete=True)

asyncio.run(main())
"""


def test_a_command_streams_its_output_and_times_out():
    task("any")
    done = offline("python", "-c", DIRECT, JAIL_ENVIRONMENT)
    assert done.stdout == "stderr a\n3 /app/sub\nCommand timed out after 1 seconds\n", done.stderr
