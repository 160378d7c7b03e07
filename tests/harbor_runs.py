"""The real `harbor run`, on local tasks, in a network namespace that has only loopback.

Harbor needs Python 3.12, so it lives in a venv of its own, whose path is in TEST_HARBOR.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import only_loopback
from support import need

JAIL_ENVIRONMENT = "jail.agents.harbor:JailEnvironment"
WITH_ONE_USER = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
# Serves the test's own directory on the namespace's loopback while Harbor runs.
_WITH_SERVER = """
import http.server, subprocess, sys, threading
server = http.server.HTTPServer(("127.0.0.1", 8000), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:]))
"""


def write_task(name, solution, check, settings="", files=()):
    contents = {
        "instruction.md": "Do it.",
        "task.toml": settings,
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\n({check}\n); echo $((! $?)) >/logs/verifier/reward.txt\n",
        **dict(files),
    }
    Path("tasks", name, "environment").mkdir(parents=True)
    for relative, text in contents.items():
        (path := Path("tasks", name, relative)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def offline(program, *arguments, under=None):
    need(os.environ.get("TEST_HARBOR"), "TEST_HARBOR, a venv that has agent-jail[harbor]")
    programs = Path(os.environ["TEST_HARBOR"], "bin")
    quiet = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "COLUMNS": "300"}
    under = under or only_loopback.prefix()
    return subprocess.run(
        [*under, programs / "python", "-c", _WITH_SERVER, programs / program, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=os.environ | quiet,
    )


def harbor(*arguments, environment=JAIL_ENVIRONMENT, agent="oracle", under=None):
    shutil.rmtree("jobs", ignore_errors=True)
    usual = ["-p", "tasks", "-o", "jobs", "-n", "2", "-a", agent, "--env", environment]
    return offline("harbor", "run", *usual, *arguments, under=under)


def outcomes(*arguments, **more):
    """Runs every task. For each, its reward, or else the message of what stopped it."""
    done = harbor(*arguments, **more)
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


def builds():
    """How many the last run started."""
    return sum(log.read_text().count(" as task/") for log in Path("jobs").glob("*/*/trial.log"))
