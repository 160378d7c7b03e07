"""The real deepagents package, driven by a scripted model."""

import asyncio
import base64
import importlib.util

import images
import pytest
from support import eventually, marker, need, sleeping

import jail

POLICY = "refused by the jail's policy"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    need(importlib.util.find_spec("deepagents"), "agent-jail[deepagents]")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


def backend(opened):
    from jail.agents.deepagents import JailBackend

    return JailBackend(opened)


@pytest.fixture(params=["blocking", "asyncio"])
def act(request):
    """Has a model make these tool calls in turn, and returns what it was told."""

    def run(served, *calls):
        from deepagents import create_deep_agent
        from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
        from langchain_core.messages import AIMessage

        class Scripted(GenericFakeChatModel):
            def bind_tools(self, tools, **options):
                return self

        script = [
            AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"call{number}"}])
            for number, (name, arguments) in enumerate(calls)
        ]
        agent = create_deep_agent(Scripted(messages=iter([*script, "Done."])), backend=served)
        task = {"messages": "Go."}
        blocking = request.param == "blocking"
        state = agent.invoke(task) if blocking else asyncio.run(agent.ainvoke(task))
        return [message.text for message in state["messages"] if message.type == "tool"]

    return run


def test_every_tool_works(act, ws):
    file = f"{ws}/src/a.py"
    with jail.Jail("dev") as j:
        *_, ran, read, listed, globbed, found, _ = act(
            backend(j),
            ("write_file", {"file_path": file, "content": "print(6 * 6)\n"}),
            ("edit_file", {"file_path": file, "old_string": "* 6", "new_string": "* 7"}),
            ("execute", {"command": "python3 src/a.py; echo oops >&2; exit 3"}),
            ("read_file", {"file_path": file}),
            ("ls", {"path": str(ws)}),
            ("glob", {"pattern": "**/*.py"}),
            ("grep", {"pattern": "TODO"}),
            ("delete", {"file_path": f"{ws}/README.md"}),
        )
    assert "42" in ran and "oops" in ran and "exit code 3" in ran
    assert "print(6 * 7)" in read and f"{ws}/src" in listed and "README.md" in found
    assert globbed == str([file])
    assert [path.name for path in ws.iterdir()] == ["src"]


def test_a_secret_is_refused_unless_granted(act, ws, secret):
    (ws / "link").symlink_to(secret)
    calls = [
        ("read_file", {"file_path": str(secret)}),
        ("read_file", {"file_path": f"{ws}/link"}),
        ("execute", {"command": f"cat {secret}"}),
        ("grep", {"pattern": "canary", "path": str(secret.parent), "output_mode": "content"}),
    ]
    with jail.Jail("dev") as plain, jail.Jail("dev", read=[secret.parent]) as granted:
        refused, allowed = act(backend(plain), *calls), act(backend(granted), *calls)
    assert POLICY in refused[0] and "canary-secret" not in "".join(refused)
    assert all("canary-secret" in answer for answer in allowed)


def test_a_reader_reads_and_nothing_more(act, ws):
    file = f"{ws}/README.md"
    with jail.Jail("reader") as j:
        read, listed, *refused = act(
            backend(j),
            ("read_file", {"file_path": file}),
            ("ls", {"path": str(ws)}),
            ("write_file", {"file_path": file, "content": "x"}),
            ("edit_file", {"file_path": file, "old_string": "TODO", "new_string": "x"}),
            ("execute", {"command": "true"}),
        )
    assert "TODO" in read and file in listed
    assert [POLICY in answer for answer in refused] == [True] * 3
    assert (ws / "README.md").read_text() == "TODO: write\n"


def test_a_model_can_shorten_the_timeout_but_not_lengthen_it(act):
    with jail.Jail("dev", timeout=1.5) as j:
        calls = [("execute", {"command": "sleep 30", "timeout": each}) for each in (3000, 0, 1)]
        longer, lifted, shorter = act(backend(j), *calls)
    assert "limit of 1.5s" in longer and "limit of 1.5s" in lifted and "limit of 1s" in shorter


def test_bad_input_is_an_answer(act, ws):
    with jail.Jail("dev") as j:
        nul, absent, unmatched, directory = act(
            backend(j),
            ("execute", {"command": "echo \0"}),
            ("read_file", {"file_path": f"{ws}/absent"}),
            ("edit_file", {"file_path": f"{ws}/README.md", "old_string": "?", "new_string": ""}),
            ("write_file", {"file_path": str(ws), "content": ""}),
        )
    assert "NUL" in nul and "No such file" in absent and "not found" in unmatched
    assert "directory" in directory


def test_large_results_can_be_kept_in_the_jails_tmp(act):
    from deepagents.backends import CompositeBackend

    with jail.Jail("dev") as j:
        served = CompositeBackend(backend(j), routes={}, artifacts_root="/tmp")
        (answer,) = act(served, ("execute", {"command": "seq 50000"}))
        (name,) = j.list_dir("/tmp/large_tool_results")
        assert name in answer and b"\n25000\n" in j.read_file(f"/tmp/large_tool_results/{name}")


def test_line_endings_pages_and_images(ws):
    (ws / "dos.txt").write_bytes(b"a\r\nb\r\nc\r\n")
    (ws / "a.png").write_bytes(b"\x89PNG\xff")
    with jail.Jail("dev") as j:
        assert backend(j).read("dos.txt", 1, 1).file_data["content"] == "b"
        assert backend(j).edit("dos.txt", "a\nb", "x\ny").occurrences == 1
        assert base64.b64decode(backend(j).read("a.png").file_data["content"]) == b"\x89PNG\xff"
    assert (ws / "dos.txt").read_bytes() == b"x\r\ny\r\nc\r\n"


def test_transfers_report_each_file_and_respect_a_stage(ws, secret):
    with jail.Jail("dev", stage=True) as j:
        sent = backend(j).upload_files([("a", b"\xff"), (str(secret), b""), ("\0", b"")])
        got = backend(j).download_files(["a", str(secret), "absent"])
    assert [each.error for each in sent] == [None, "permission_denied", "invalid_path"]
    assert [each.content or each.error for each in got] == [
        b"\xff",
        "permission_denied",
        "file_not_found",
    ]
    assert not (ws / "a").exists() and secret.read_text() == "canary-secret"


def test_cancelling_ends_the_command():
    async def main(mark):
        async with jail.AsyncJail("dev") as j:
            task = asyncio.create_task(backend(j).aexecute(f"sleep {mark}"))
            assert await asyncio.to_thread(eventually, lambda: sleeping(mark))
            task.cancel()
            await asyncio.wait([task])
            assert not sleeping(mark)

    asyncio.run(main(marker()))


@pytest.mark.parametrize("is_async", [False, True])
def test_grep_says_so_if_it_could_not_search(is_async):
    def grep(opened, word, **options):
        method = backend(opened).agrep if is_async else backend(opened).grep
        found = method(word, "/etc/passwd", **options)
        return asyncio.run(found) if is_async else found

    with jail.Jail("task", image=images.tiny()) as with_busybox:
        assert "GNU grep" in grep(with_busybox, "root").error
    with jail.Jail("dev") as j:
        assert grep(j, "root").matches and grep(j, "ROOT").matches == []
        assert grep(j, "ROOT", ignore_case=True).matches


def test_delete_needs_no_shell_and_says_why_it_is_refused(ws):
    with jail.Jail("reader") as j:
        assert POLICY in backend(j).delete(f"{ws}/README.md").error
    with jail.Jail("reader", write=["."]) as j:
        assert asyncio.run(backend(j).adelete(f"{ws}/README.md")).error is None
        assert "not found" in backend(j).delete(f"{ws}/README.md").error
