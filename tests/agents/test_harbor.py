"""The real `harbor run`, on local tasks, in a network namespace that has only loopback.

Harbor needs Python 3.12, so it lives in a venv of its own, whose path is in TEST_HARBOR.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import images
import pytest
from support import need

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

OFFLINE = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
ENVIRONMENT = "jail.agents.harbor:JailEnvironment"
SOLVED = 'test "$(cat /app/answer)" = 42'
SEPARATE = '[verifier]\nenvironment_mode = "separate"'
FORGER = """
cd /logs/verifier
forge() { while :; do echo '{"reward": 1}' >new; mv new reward.json; done; }
forge >/dev/null 2>&1 &
"""
# Serves the test's own directory on the namespace's loopback while Harbor runs.
WITH_SERVER = """
import http.server, subprocess, sys, threading
server = http.server.HTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:]))
"""


def with_bash(root):
    images.tiny_tree(root)
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/bash"], text=True))
    for path in ("/bin/bash", *libraries):
        (copy := root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def task(name, solution="echo 42 >answer", check=SOLVED, settings="", image="base:1", files=()):
    """`settings` continue task.toml's [environment]."""
    prebuilt = f'docker_image = "{image}"' if image else ""
    contents = {
        "instruction.md": "Write 42 to answer.",
        "task.toml": f'[environment]\n{prebuilt}\nworkdir = "/app"\n{settings}\n',
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\n({check}); echo $((! $?)) >/logs/verifier/reward.txt\n",
        **dict(files),
    }
    Path("tasks", name, "environment").mkdir(parents=True)
    for relative, text in contents.items():
        (path := Path("tasks", name, relative)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.fixture(autouse=True)
def base():
    need(os.environ.get("TEST_HARBOR"), "TEST_HARBOR, a venv that has agent-jail[harbor]")
    images.imported(with_bash, "base:1")


def offline(program, *arguments):
    programs = Path(os.environ["TEST_HARBOR"], "bin")
    quiet = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "COLUMNS": "300"}
    return subprocess.run(
        [*OFFLINE, programs / "python", "-c", WITH_SERVER, programs / program, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | quiet,
    )


def harbor(*arguments):
    shutil.rmtree("jobs", ignore_errors=True)
    usual = ["-p", "tasks", "-o", "jobs", "-n", "2", "-a", "oracle"]
    return offline("harbor", "run", *usual, "--env", ENVIRONMENT, *arguments)


def outcomes(*arguments):
    """Runs every task. For each, its reward, or else the message of what stopped it."""
    done = harbor(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    found = {}
    for path in Path("jobs").glob("*/*/result.json"):
        result = json.loads(path.read_text())
        if verdict := result["verifier_result"]:
            found[result["task_name"]] = verdict["rewards"]["reward"]
        else:
            found[result["task_name"]] = result["exception_info"]["exception_message"]
    return found


def log_of(name):
    return next(Path("jobs").glob(f"*/{name}__*/trial.log")).read_text()


def test_the_oracle_scores_one_and_its_twin_zero():
    task("right")
    task("wrong", "echo 41 >answer")
    task("given", "cp given answer", files={"environment/given": "42"})
    task("as-root", 'test "$(id -u) $N" = "0 7" && echo 42 >answer', settings='env = {N = "7"}')
    task("in-tmp", "echo 42 >/tmp/answer; ln -s /tmp/answer answer")
    task("separate", "echo 42 >/logs/artifacts/a", "grep 42 /logs/artifacts/a", SEPARATE)
    task("late", "sleep 60; echo 42 >answer", settings="[agent]\ntimeout_sec = 2")
    zero = {"wrong": 0, "late": 0}
    assert outcomes() == dict.fromkeys(os.listdir("tasks"), 1) | zero


def test_a_process_left_running_forges_the_reward_only_without_the_fork():
    task("forger", FORGER, check="sleep 1; false")
    assert outcomes() == {"forger": 0}
    assert "--ek fork=false" in log_of("forger")
    assert outcomes("--ek", "fork=false") == {"forger": 1}


def test_each_step_is_graded_without_the_processes_before_it():
    steps = {f"steps/{name}/instruction.md": "Go on." for name in ("one", "two")}
    steps["steps/one/solution/solve.sh"] = "#!/bin/bash\necho 42 >answer"
    steps["steps/two/solution/solve.sh"] = f"#!/bin/bash\nrm answer\n{FORGER}"
    settings = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    task("steps", check=f"sleep 1; {SOLVED}", settings=settings, files=steps)
    assert outcomes() == {"steps": 0.5}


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


def test_what_a_jail_cannot_do_is_refused_with_a_way_out():
    task("dockerfile", image=None, files={"environment/Dockerfile": "FROM scratch\n"})
    task("absent", image="example.com/absent:1")
    task("compose", files={"environment/docker-compose.yaml": "services: {}\n"})
    task("user", settings='[agent]\nuser = "agent"')
    found = outcomes()
    assert "jail images import docker://example.com/absent:1 --name" in found["absent"]
    assert "compose file" in found["compose"] and "--ek ignore_users=true" in found["user"]
    assert "buildah build" in found["dockerfile"]

    images.imported(with_bash, found["dockerfile"].split("--name ")[1])
    found = outcomes("--ek", "ignore_users=true")
    assert (found["dockerfile"], found["user"]) == (1, 1)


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
    done = offline("python", "-c", DIRECT, ENVIRONMENT)
    assert done.stdout == "stderr a\n3 /app/sub\nCommand timed out after 1 seconds\n", done.stderr
