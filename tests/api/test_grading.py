"""The examples and the code of docs/services.md."""

import collections
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import images
import pytest
from support import PYTHON, need

from jail import places

TOP = Path(__file__).parents[2]


def commands_started(state):
    """For each task, the jails in which it began to run."""
    started = collections.defaultdict(list)
    for line in Path(state, "audit/audit.jsonl").read_text().splitlines():
        record = json.loads(line)
        if record["action"] == "command":
            started[record["task_id"]].append(record["jail"])
    return started


def python_tree(root):
    """Busybox, and as much of the host's Python as the snippets need."""
    images.tiny_tree(root)
    shutil.copy(PYTHON, root / "usr/bin/python3")
    for library in re.findall(r"/\S+", subprocess.check_output(["ldd", PYTHON], text=True)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    stdlib = Path("usr/lib", Path(PYTHON).resolve().name)
    shutil.copytree("/" / stdlib / "encodings", root / stdlib / "encodings")
    shutil.copy("/" / stdlib / "os.py", root / stdlib)
    return root


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_verdict_is_right_and_each_snippet_has_a_jail_of_its_own(count):
    command = [sys.executable, TOP / "examples/grade.py", str(count)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert f"{count} graded, 0 misjudged" in done.stdout, done.stdout + done.stderr
    started = commands_started(places.state_dir())
    assert len({jails[0] for jails in started.values()}) == count
    assert os.listdir(f"{places.state_dir()}/layers") == []


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ray_survives_a_killed_worker(tmp_path, public_directory):
    python = os.environ.get("TEST_RAY_PYTHON", sys.executable)
    finds_ray = "import importlib.util as u; exit(not u.find_spec('ray'))"
    need(subprocess.call([python, "-c", finds_ray]) == 0, "ray, or TEST_RAY_PYTHON")
    alone = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc"]
    cluster = [python, TOP / "tests/ray_cluster.py", public_directory]  # Short, for Ray's sockets.
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    done = subprocess.run(
        [*alone, "--die-with-parent", *cluster, python_tree(tmp_path / "root"), "30"],
        env=os.environ | quiet,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "30 graded, 0 misjudged" in done.stdout
    runs = collections.Counter()
    for node in ("first", "second"):
        state = Path(public_directory, node, "jail")
        started = commands_started(state)
        assert started and os.listdir(state / "layers") == []
        runs.update({task: len(jails) for task, jails in started.items()})
    assert len(runs) == 30 and runs.total() == 31  # The interrupted one ran again.


def test_the_code_on_the_page_runs(ws, tmp_path, named):
    for name, text in {
        "case7/solve.sh": "mkdir out; echo 42 | tee out/answer",
        "tests/check.sh": "grep -q 42 /answer",
    }.items():
        (ws / name).parent.mkdir()
        (ws / name).write_text(text)
    root = images.tiny_tree(tmp_path / "root")
    subprocess.run(["tar", "-cf", "rootfs.tar", "-C", root, "."], check=True)
    blocks = re.findall(r"```python\n(.*?)```", (TOP / "docs/services.md").read_text(), re.S)
    said = subprocess.check_output([sys.executable, "-c", "\n".join(blocks)], text=True)
    assert said == "exited 0 42\n\nready\n\n0\n"
    assert (ws / "results/7/answer").read_text() == "42\n"
