"""Inspect with real users: the whole of its self_check, and tasks that were written for Docker."""

import os
import subprocess
import sys

import images
import pytest
from inspect_ai import Task, eval as evaluate
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.tool import text_editor
from inspect_ai.util import ComposeConfig, ComposeService, sandbox
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

import jail
from jail.features.images.storage import rights


@pytest.fixture(scope="module", autouse=True)
def stored():
    images.debian()
    images.tiny()
    yield
    with rights.as_root() as root:
        root.run("rm", "-rf", jail.places.state_dir())


@pytest.fixture(scope="module")
def dockerfile(tmp_path_factory):
    """Not as root, whom some of the checks expect a file's mode to stop."""
    file = tmp_path_factory.mktemp("task") / "Dockerfile"
    file.write_text("FROM debian\nRUN useradd -m dev\nUSER dev\nWORKDIR /home/dev\n")
    return str(file)


@pytest.fixture
async def sandbox_env(dockerfile):
    kind = registry_find_sandboxenv("jail")
    environments = await kind.sample_init("self_check", dockerfile, {})
    yield environments["default"]
    await kind.sample_cleanup("self_check", dockerfile, environments, False)


@solver
def running(script, user=None):
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "-c", script], user=user)).stdout
        return state

    return solve


def said(log):
    assert log.status == "success", log.error
    return [sample.output.completion.strip() for sample in log.samples]


def run(tmp_path, script, config, samples=None, user=None):
    task = Task(samples or [Sample("Go.")], solver=running(script, user), sandbox=config)
    return evaluate(task, "mockllm/model", sandbox="jail", log_dir=str(tmp_path), display="none")[0]


TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def look():
    async def solve(state, generate):
        script = "cat /built /tmp/started; id -u; pwd; echo $HTTP_PROXY"
        state.output.completion = (await sandbox().exec(["sh", "-c", script])).stdout
        return state
    return solve

@task
def any_task():
    return Task([Sample("One."), Sample("Two.")], solver=look(), sandbox="docker")
"""
DOCKERFILE = """
FROM tiny
RUN cat /proc/sys/kernel/random/uuid >/built && chmod 1777 /tmp
USER 7
WORKDIR /var
ENTRYPOINT ["sh", "-c", "echo started >/tmp/started; exec $0 $*"]
"""


def test_a_dockerfile_beside_the_task_is_built_once_and_honoured(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "Dockerfile").write_text(DOCKERFILE)
    (tmp_path / ".dockerignore").write_text("logs/\n")

    def outputs():
        words = ["eval", "task.py", "--sandbox=jail", "--model=mockllm/model", "--display=none"]
        command = [sys.executable, "-B", "-m", "inspect_ai._cli.main", *words]
        subprocess.run(command, cwd=tmp_path, check=True)
        latest = max((tmp_path / "logs").glob("*.eval"), key=os.path.getmtime)
        return said(read_eval_log(latest))

    first = outputs()
    assert first[0].split()[1:] == ["started", "7", "/var"]
    assert first + outputs() == [first[0]] * 4
    (tmp_path / "new").touch()
    assert outputs()[0] != first[0]


def test_the_tools_that_inspect_injects_act_as_the_images_user(tmp_path, dockerfile):
    @solver
    def editing():
        async def solve(state, generate):
            await text_editor()(command="create", path="/tmp/note", file_text="hello")
            return state

        return solve

    steps = [editing(), running("stat -c %U /tmp/note")]
    task = Task([Sample("Go.")], solver=steps, sandbox=("jail", dockerfile))
    assert said(evaluate(task, "mockllm/model", log_dir=str(tmp_path), display="none")[0]) == [
        "dev"
    ]


def test_each_samples_metadata_fills_in_its_compose_file(tmp_path):
    service = "image: tiny, command: sleep 999, user: '${SAMPLE_METADATA_UID:?}'"
    (file := tmp_path / "compose.yaml").write_text(f"services: {{default: {{{service}}}}}")
    samples = [Sample("Go.", metadata={"uid": uid}) for uid in (5, 6)]
    assert said(run(tmp_path, "id -u", ("docker", str(file)), samples)) == ["5", "6"]


def test_a_compose_config_and_the_user_that_a_solver_asks_for(tmp_path):
    service = ComposeService(image="tiny", command="sleep 999", user="5", cpus=1, init=True)
    config = ("docker", ComposeConfig(services={"default": service}))
    assert said(run(tmp_path, "id -u", config, user="root")) == ["0"]
    assert "no user 'absent'" in run(tmp_path, "id -u", config, user="absent").error.message


def test_a_sample_whose_container_has_stopped_gets_no_score(tmp_path):
    service = ComposeService(image="tiny", command="sh -c 'exit 3'")
    log = run(tmp_path, "true", ("docker", ComposeConfig(services={"default": service})))
    assert log.status == "error" and "ended with status 3" in log.error.message
