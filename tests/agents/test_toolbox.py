"""The tools that a model is given, and what it is told."""

import asyncio
import json
import os
import threading

import pytest
from hypothesis import given, strategies as st
from support import eventually, marker, sleeping

import jail
from jail.agents import Toolbox, adapting


@pytest.fixture
def tools():
    with jail.Jail("dev") as opened, Toolbox(opened, max_chars=1000) as toolbox:
        yield toolbox


@pytest.fixture
def logged(cli):
    def read(action):
        records = map(json.loads, cli("audit", "show", "--json").stdout.splitlines())
        return [(r["outcome"], r["target"]) for r in records if r["action"] == action]

    return read


def test_a_model_writes_lists_reads_and_runs(tools):
    assert "Wrote 3 bytes" in tools.call("write_file", {"path": "a/b", "content": "é\n"})
    assert tools.call("list_dir") == "README.md\na/"
    assert tools.call("read_file", '{"path": "a/b", "offset": null}') == "é\n"
    arguments = {"command": ["cat", "b", "-", "nothing"], "cwd": "a", "input": "fed"}
    reply = tools.reply("run_command", arguments)
    assert reply.is_error and reply.text.startswith("Exit code 1\nstdout:\né\nfed\nstderr:\ncat: ")


def test_the_shapes_carry_the_same_schemas(tools):
    shapes = map(tools.schemas, ("anthropic", "openai", "openai-responses"))
    for name, anthropic, chat, responses in zip(tools.names, *shapes, strict=True):
        assert anthropic.keys() == {"name", "description", "input_schema"}
        assert responses == {"type": chat["type"], **chat["function"]}
        assert (responses["type"], responses["name"], anthropic["name"]) == ("function", name, name)
        assert responses["parameters"] == anthropic["input_schema"]
    command = tools.schemas("anthropic")[0]["input_schema"]["properties"]["command"]
    assert (command["type"], command["items"]) == ("array", {"type": "string"})
    with pytest.raises(ValueError, match="anthropic"):
        tools.schemas("other")


def test_a_model_is_not_told_that_it_wrote_a_secret_file(ws):
    (ws / ".env").write_text("KEY=secret\n")
    with jail.Jail("dev") as opened:
        reply = Toolbox(opened).call("write_file", {"path": ".env", "content": "A=1"})
    assert "--write" in reply and (ws / ".env").read_text() == "KEY=secret\n"


def test_a_fifo_is_not_blamed_on_policy(ws, tools):
    os.mkfifo(ws / "pipe")
    assert tools.call("read_file", {"path": "pipe"}).startswith("Error: cannot read pipe")


def test_only_permitted_tools_are_offered(ws, logged):
    arguments = {"path": "outbox/note", "content": "x"}
    with jail.Jail("reader") as opened:
        tools = Toolbox(opened)
        assert tools.names == ("run_command", "read_file", "list_dir")
        assert "policy" in tools.call("write_file", arguments) and not (ws / "outbox").exists()
    assert logged("tool") == [("refused", "write_file")]
    with jail.Jail("triage") as opened:
        assert "Wrote" in Toolbox(opened).call("write_file", arguments)
    with jail.Jail(jail.Profile()) as opened:
        assert Toolbox(opened).names == ("read_file", "list_dir")


def test_a_refusal_says_what_and_that_it_is_policy(secret):
    calls = [("read_file", {"path": str(secret)}), ("run_command", {"command": ["id"]})]
    with jail.Jail("reader") as opened:
        file, program = (Toolbox(opened).reply(*call) for call in calls)
    assert str(secret) in file.text and "--allow-exec id" in program.text
    for reply in (file, program):
        assert reply.is_error and all(w in reply.text for w in ("Refused", "policy", "operator"))
    with jail.Jail("reader", read=[secret], allow_exec=["id"]) as opened:
        file, program = (Toolbox(opened).reply(*call) for call in calls)
    assert file.text == "canary-secret" and not program.is_error


def test_a_refused_write_by_a_command_points_at_policy():
    call = ("run_command", {"command": ["touch", "new"]})
    with jail.Jail("reader", allow_exec=["touch"]) as closed, jail.Jail("dev") as writable:
        assert "policy" in Toolbox(closed).call(*call)
        assert Toolbox(writable).call(*call) == "Exit code 0"


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("shell", {}, "no tool 'shell'"),
        (["x"], {}, "no tool"),
        ("run_command", "{", "not valid JSON"),
        pytest.param("run_command", "[" * 100_000, "not valid JSON", id="deep"),
        ("run_command", "[]", "JSON object"),
        ("run_command", {}, "command is required"),
        ("run_command", {"command": "ls -l"}, "array of strings"),
        ("run_command", {"command": []}, "empty"),
        ("run_command", {"command": ["a\0"]}, "NUL"),
        ("run_command", {"command": ["true", "x" * 3_000_000]}, "too long"),
        ("run_command", {"command": ["true"], "cwd": "missing"}, "No such file"),
        ("run_command", {"command": ["env"], "env": {"A": "b"}}, "no argument 'env'"),
        ("run_command", {"command": ["true"], "read": ["/"]}, "no argument 'read'"),
        ("run_command", {"command": ["true"], "timeout": "none"}, "above 0"),
        ("run_command", '{"command": ["true"], "timeout": NaN}', "above 0"),
        ("read_file", {"path": "missing"}, "No such file"),
        ("read_file", {"path": "/usr/bin/true"}, "binary"),
        ("read_file", {"path": "README.md", "offset": -1}, "whole number"),
        ("write_file", '{"path": "a", "content": "\\ud800"}', "valid Unicode"),
        ("list_dir", {"path": "README.md"}, "Not a directory"),
    ],
)
def test_bad_input_is_explained(tools, name, arguments, said):
    reply = tools.reply(name, arguments)
    assert reply.is_error and said in reply.text and len(reply.text) < 3000
    assert not tools.reply("run_command", {"command": ["true"]}).is_error


def test_no_input_raises():
    scalar = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
    keys = st.sampled_from(["command", "path", "cwd", "timeout", "offset", "input"])
    with jail.Jail("reader") as opened:
        tools = Toolbox(opened)

        @given(st.sampled_from(tools.names), st.dictionaries(keys, scalar | st.lists(scalar)))
        def check(name, arguments):
            assert tools.call(name, json.dumps(arguments)).encode()

        check()


def test_a_timeout_only_shortens_the_profiles():
    with jail.Jail("dev", timeout=1) as opened:
        tools = Toolbox(opened)
        short, long = (
            tools.call("run_command", {"command": ["sleep", "30"], "timeout": seconds})
            for seconds in (0.1, 10**400)
        )
    assert "after 0.1s." in short and "after 1s, the most" in long


def test_output_is_capped_and_files_come_in_pages(tools, ws):
    text = tools.call("run_command", {"command": ["sh", "-c", "seq 99999; echo oops >&2"]})
    assert len(text) < 1100 and all(part in text for part in ("\n1\n", "left out", "99999", "oops"))
    (ws / "long").write_text(whole := "".join(f"{n}\n" for n in range(1000)))
    seen = ""
    while "offset=" in (page := tools.call("read_file", {"path": "long", "offset": len(seen)})):
        seen += page.rpartition("\n")[0]
        assert page.endswith(f"offset={len(seen)}]") and len(page) < 1100
    assert seen and seen + page == whole


def test_odd_bytes_become_valid_text(tools, ws):
    (ws / os.fsdecode(b"a\xff\nb")).touch()
    (ws / "latin").write_bytes(b"caf\xe9")
    assert "a\\udcff\\nb" in tools.call("list_dir")
    assert "not UTF-8" in tools.call("read_file", {"path": "latin"})


def test_an_ended_jail_is_an_error_not_an_exception():
    with jail.Jail("reader") as opened:
        tools = Toolbox(opened)
    assert "the jail has ended" in tools.call("list_dir")


def test_only_true_approves_and_each_answer_is_recorded(ws, logged):
    def approve(name, arguments):
        return {"yes": True, "no": False, "vague": "no"}[arguments["command"].pop()]

    with jail.Jail("dev") as opened:
        tools = Toolbox(opened, approve=approve)
        for word in ("yes", "no", "vague", "raises"):
            text = tools.call("run_command", {"command": ["touch", word]})
            assert (ws / word).exists() == ("did not approve" not in text) == (word == "yes")
    assert logged("approval")[:2] == [
        ("approved", "run_command touch yes"),
        ("declined", "run_command touch no"),
    ]


def test_an_async_callback_holds_a_call(ws):
    async def main():
        asked, answers = asyncio.Event(), asyncio.Queue()

        async def approve(name, arguments):
            asked.set()
            return await answers.get()

        async with jail.AsyncJail("dev") as opened:
            tools, call = Toolbox(opened, approve=approve), {"path": "held", "content": ""}
            assert "did not approve" in tools.call("write_file", call)  # It cannot be awaited.
            task = asyncio.create_task(tools.acall("write_file", call))
            await asked.wait()
            assert not (ws / "held").exists()
            answers.put_nowait(True)
            assert "Wrote" in await task and (ws / "held").exists()

    asyncio.run(main())


def test_an_approval_that_comes_after_cancelling_runs_nothing(ws, logged):
    asked, answer = threading.Event(), threading.Event()

    async def main(tools):
        task = asyncio.create_task(tools.acall("write_file", {"path": "late", "content": ""}))
        await asyncio.to_thread(asked.wait)
        task.cancel()
        await asyncio.wait([task])

    with jail.Jail("dev") as opened:
        with Toolbox(opened, approve=lambda *_: asked.set() or answer.wait()) as tools:
            asyncio.run(main(tools))
            answer.set()
        assert logged("approval") == [("cancelled", "write_file late")]
    assert not (ws / "late").exists()


def test_cancelling_kills_the_command(tools):
    async def main():
        task = asyncio.create_task(tools.acall("run_command", {"command": ["sleep", mark]}))
        assert await asyncio.to_thread(eventually, lambda: sleeping(mark))
        task.cancel()
        assert await asyncio.to_thread(eventually, lambda: not sleeping(mark))

    mark = marker()
    asyncio.run(main())


def test_a_script_that_the_model_can_mend_is_not_called_policy(tools, ws):
    (ws / "script").write_text("true")
    for mode, advice in ((0o644, "chmod +x"), (0o755, "#! line")):
        (ws / "script").chmod(mode)
        answer = tools.call("run_command", {"command": ["./script"]})
        for said in (answer, adapting.remarks(jail.run(["./script"], "dev"))):
            assert advice in said and "policy" not in said
    assert "policy" in adapting.remarks(jail.run(["./script"], "reader"))


def test_a_hostile_name_forges_no_line_in_jails_own_notes(tools, ws):
    name = "x\x1b[2J\nForged"
    (ws / f"{name}.sh").touch()
    answers = [
        tools.call("run_command", {"command": [name]}),
        tools.call("run_command", {"command": [f"./{name}.sh"]}),
        tools.call("read_file", {"path": f"/{name}"}),
        adapting.remarks(jail.run([name], "dev")),
    ]
    assert all(r"x\x1b[2J\nForged" in answer and name not in answer for answer in answers)
