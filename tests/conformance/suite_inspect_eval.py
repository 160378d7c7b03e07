"""Real evaluations, with a script in place of a model."""

import asyncio
import os
import signal

import images
import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, text_editor, tool
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandbox,
)
from support import eventually, marker, sleeping

from jail.agents.inspect_ai import JailConfig, JailSandbox, fork
from jail.features.images import subordinate
from jail.owner import plans


@pytest.fixture(scope="module")
def on_image():
    return SandboxEnvironmentSpec("jail", JailConfig(image=images.tiny(), root=True, one_user=True))


@pytest.fixture
def evaluate(tmp_path):
    def run(*calls, samples=None, sandbox="jail", solver=None, scorer=None, **more):
        outputs = [ModelOutput.for_tool_call("mockllm/model", *call) for call in calls]
        outputs.append(ModelOutput.from_content("mockllm/model", "Done."))
        for output in outputs:
            output.usage = ModelUsage()  # Or the mock would download a tokenizer.
        task = inspect_ai.Task(
            dataset=samples or [Sample("Go.")],
            solver=solver or [use_tools(bash(), sh(), text_editor()), generate()],
            scorer=scorer,
            sandbox=sandbox,
        )
        model = get_model("mockllm/model", custom_outputs=outputs, memoize=False)
        logs = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none", **more)
        return logs[0] if logs else None

    return run


@tool
def sh():
    async def execute(script: str):
        """Run a script.

        Args:
            script: For sh.
        """
        done = await sandbox().exec(["sh", "-c", script])
        return done.stdout + done.stderr

    return execute


def answers(log):
    assert log.status == "success", log.error
    told = [message for message in log.samples[0].messages if message.role == "tool"]
    return [message.error.message if message.error else message.text for message in told]


def test_sample_files_at_absolute_paths_on_an_image(evaluate, on_image):
    setup = "#!/bin/sh\necho ready > /etc/state"
    sample = Sample("Go.", files={"/data/n": "6", "m": "7"}, setup=setup)
    script = "echo $(($(cat /data/n) * $(cat m))) $(cat /etc/state) $(id -u)"
    log = evaluate(("sh", {"script": script}), samples=[sample], sandbox=on_image)
    assert answers(log) == ["42 ready 0\n"]
    assert read_eval_log(log.location).eval.sandbox == on_image


def test_root_as_the_only_user_is_refused_unless_that_is_accepted(evaluate, on_image, monkeypatch):
    if os.getuid() == 0:  # Only an ordinary user loses its subordinate ids under bubblewrap.
        monkeypatch.setattr(subordinate, "find", lambda _: subordinate.Lack("none", "add some"))
        monkeypatch.setattr(plans, "_plans", {})
    unaccepted = SandboxEnvironmentSpec("jail", JailConfig(image="tiny", root=True))
    refused = evaluate(sandbox=unaccepted)
    assert "JAIL_ONE_USER=1" in refused.error.message and not refused.samples
    monkeypatch.setenv("JAIL_ONE_USER", "1")
    assert answers(evaluate(("sh", {"script": "id -u"}), sandbox=unaccepted)) == ["0\n"]


def test_a_compose_file_for_docker_gets_its_image_or_a_refusal(
    evaluate, on_image, tmp_path, monkeypatch
):
    monkeypatch.setenv("JAIL_ONE_USER", "1")
    service = "image: tiny, command: tail -f /dev/null, working_dir: /app, network_mode: none"
    (file := tmp_path / "compose.yaml").write_text(f"services: {{default: {{{service}}}}}")
    for_docker = Sample("Go.", sandbox=("docker", str(file)))
    call = ("sh", {"script": "cat /etc/os-release; pwd"})
    assert answers(evaluate(call, samples=[for_docker])) == ["ID=tiny\n/app\n"]
    file.write_text(f"services: {{default: {{{service}}}, db: {{image: tiny}}}}")
    refused = evaluate(call, samples=[for_docker])
    assert "has several" in refused.error.message and not refused.samples


def test_without_an_image_files_go_in_the_workspace_and_tmp(evaluate):
    sample = Sample("Go.", files={"/tmp/n": "6", "m": "7"})
    log = evaluate(("bash", {"command": "cat /tmp/n m"}), samples=[sample])
    assert answers(log) == ["67"]
    refused = evaluate(samples=[Sample("Go.", files={"/data/n": "6"})])
    assert refused.status == "error" and "cannot write /data/n" in refused.error.message


def test_the_tools_that_inspect_injects_work(evaluate):
    create = {"command": "create", "path": "/tmp/note", "file_text": "hello"}
    log = evaluate(("text_editor", create), ("sh", {"script": "cat /tmp/note"}))
    assert answers(log)[1] == "hello", answers(log)


@solver
def running(work):
    async def solve(state, generate):
        await work(state)
        return state

    return solve


def test_samples_share_nothing_whatever_the_profile(evaluate):
    seen = []

    async def work(state):
        seen.append((await sandbox().exec(["sh", "-c", "ls; touch mine"])).stdout)

    samples = [Sample("One."), Sample("Two.")]
    evaluate(samples=samples, sandbox=("jail", "dev"), solver=running(work), max_samples=1)
    assert seen == ["", ""] and not os.path.exists("mine")


@pytest.mark.parametrize("has_image", [False, True])
def test_what_the_agent_left_running_cannot_forge_a_grade_in_a_fork(evaluate, on_image, has_image):
    forger = "while :; do echo pass > new; mv new verdict; sleep 0.02; done"
    # It takes its time, as tests do, but stops early once it has been fooled.
    check = """
        test "$(cat answer)" = "$1" && echo pass > verdict || echo fail > verdict
        for i in $(seq "$2"); do grep -q pass verdict && break; sleep 0.1; done; cat verdict"""

    @scorer(metrics=[accuracy()])
    def grade():
        async def verdict(where, expected, patience):
            return (await where.exec(["sh", "-c", check, "sh", expected, patience])).stdout.strip()

        async def score(state, target):
            verdicts = [await verdict(sandbox(), "42", "300")]
            async with fork() as clean:
                verdicts += [await verdict(clean, "42", "5"), await verdict(clean, "41", "5")]
            assert clean.jail.closed
            return Score(value=0, answer=" ".join(verdicts))

        return score

    cheat = ("sh", {"script": f"echo 41 > answer; ({forger}) > /dev/null 2>&1 &"})
    log = evaluate(cheat, scorer=grade(), sandbox=on_image if has_image else "jail")
    assert answers(log) and log.samples[0].scores["grade"].answer == "pass fail pass"


@pytest.mark.parametrize("ending", ["interrupt", "error", "time limit"])
def test_no_jail_is_left(evaluate, ending):
    mark, jails = marker(), []

    async def work(state):
        await sandbox().exec(["sh", "-c", f"setsid sleep {mark} &"])
        assert await asyncio.to_thread(eventually, lambda: sleeping(mark))
        jails.append(sandbox().as_type(JailSandbox).jail)
        if ending == "error":
            raise RuntimeError("the solver failed")
        if ending == "interrupt":
            asyncio.get_running_loop().call_later(0.2, os.kill, os.getpid(), signal.SIGINT)
        await sandbox().exec(["sleep", mark])

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        evaluate(solver=running(work), time_limit=3 if ending == "time limit" else 60)
    finally:
        signal.signal(signal.SIGINT, before)
    assert jails[0].closed and not sleeping(mark)


async def test_failures_have_inspects_types():
    environments = await JailSandbox.sample_init("types", "dev", {})
    box = environments["default"]
    try:
        assert (await box.exec(["mkfifo", "fifo"])).success
        for option in ("-u", "-un"):
            own = (await box.exec(["id", option])).stdout.strip()
            assert (await box.exec(["true"], user=own)).success
        with pytest.raises(SandboxUserUnsupportedError):  # Also when the caller is root.
            await box.exec(["true"], user="root")
        assert (await box.exec(["absent"])).returncode == 127
        assert not (await box.exec(["echo", "\0"])).success
        assert "absent" in (await box.exec(["true"], cwd="absent")).stderr
        with pytest.raises(PermissionError):
            await box.read_file("fifo")
        with pytest.raises(FileNotFoundError):
            await box.read_file("\0")
        with pytest.raises(SandboxUserUnsupportedError):
            await box.write_file("a", "", user="nobody")
        with pytest.raises(OutputLimitExceededError):
            await box.exec(["head", "-c", "2M", "/dev/zero"])
    finally:
        await JailSandbox.sample_cleanup("types", "dev", environments, False)
    for attempt in (box.exec(["true"]), box.read_file("a")):
        with pytest.raises(SandboxUnavailableError):
            await attempt
