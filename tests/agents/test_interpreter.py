"""`run_python`, with a real kernel."""

import contextlib
import importlib.util
import json
import sys

import pytest
from support import eventually, marker, need, sleeping

import jail
from jail.agents import Toolbox

OURS = [sys.prefix, sys.base_prefix]
# A cell can reach the relay's pipe, and so say anything to the host.
RELAY = "import gc; relay = next(o for o in gc.get_objects() if type(o).__name__ == 'Relay'); "


@pytest.fixture
def interpreter():
    need(importlib.util.find_spec("ipykernel"), "the python extra")

    def start(profile="dev", read=(), **grants):
        opened = stack.enter_context(jail.Jail(profile, read=[*OURS, *read], **grants))
        tools = stack.enter_context(Toolbox(opened))
        return lambda code, **more: tools.reply("run_python", {"code": code, **more})

    with contextlib.ExitStack() as stack:
        yield start


def test_variables_output_errors_and_figures(interpreter, ws):
    (ws / "zmq.py").write_text("raise SystemExit")
    (ws / "mine.py").write_text("answer = 42")
    run = interpreter()
    assert run("from mine import answer").text == "[no output]"
    assert run("print('é'); answer + 1").text == "é\n43"
    failed = run("print('before'); 1 / 0")
    assert failed.is_error and "before" in failed.text and "ZeroDivisionError" in failed.text
    assert "\x1b" not in failed.text and run("input()").is_error
    (image,) = run("import matplotlib.pyplot as plt; plt.plot([1, answer])").images
    assert image.startswith(b"\x89PNG")
    flood = run("for n in range(300_000): print(n)").text
    assert len(flood) <= 30_000 and flood.startswith("0\n1\n") and flood.endswith("299999")


def test_it_is_offered_only_with_a_python_that_may_run(interpreter):
    assert "Refused: run_python" in interpreter("reader")("1 + 1").text
    run = interpreter("reader", allow_exec=["python3", sys.prefix], memory="512M", cpus=2)
    assert run("1 + 1").text == "2"
    assert "no child processes" in run("import os; os.fork()").text


def test_the_kernel_is_confined(interpreter, secret, serve):
    server = serve()
    read = f"open({str(secret)!r}).read()"
    fetch = f"import urllib.request as r; r.urlopen('{server.url}/hello').read()"
    run = interpreter(allow_host=["example.com"])
    assert "FileNotFoundError" in run(read).text and run(fetch).is_error and not server.seen
    run = interpreter(read=[secret], allow_host=[server.host])
    assert "canary-secret" in run(read).text and run(fetch).text == "b'hello'"


def test_a_timeout_interrupts_and_keeps_variables(interpreter):
    run = interpreter(timeout=3)
    run("kept = 7")
    for seconds, said in ((0.001, "after 0.001s."), (999, "after 3s, the most")):
        reply = run("while True: pass", timeout=seconds)
        assert reply.is_error and said in reply.text and "variables are kept" in reply.text
        assert run("kept").text == "7"  # The kernel itself outlives the profile's timeout.


def test_a_timeout_interrupts_an_await(interpreter):
    run = interpreter()
    run("import asyncio; kept = 7")
    reply = run("await asyncio.sleep(60)", timeout=1)
    assert "variables are kept" in reply.text and run("kept").text == "7"


def test_a_cell_that_ignores_the_interrupt_is_killed_with_its_children(interpreter):
    run, mark = interpreter(), marker()
    run("import signal, subprocess")
    run(f"subprocess.Popen(['sleep', '{mark}'], start_new_session=True)")
    assert eventually(lambda: sleeping(mark))
    reply = run("signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass", timeout=1)
    assert "variables are lost" in reply.text and eventually(lambda: not sleeping(mark))
    assert "NameError" in run("signal").text


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("exit()", "exit code 0"),
        ("import os; os._exit(3)", "exit code 3"),
        ("import time; held = b'x' * 2**30; time.sleep(30)", "Refused: memory"),
        (RELAY + "print('nonsense', file=relay.replies, flush=True)", "malformed"),
        (RELAY + "\nwhile True: relay.replies.write('x' * 65536)", "malformed"),
    ],
)
def test_a_broken_kernel_is_replaced(interpreter, code, said):
    run = interpreter(memory="400M")
    assert said in run(code).text
    assert run("1 + 1").text == "The kernel had ended, so earlier variables are lost.\n2"


def test_a_false_figure_is_left_out(interpreter):
    reply = interpreter()("display({'image/png': 'PHN2Zz4='}, raw=True)")
    assert not reply.images and "not a PNG" in reply.text


def test_a_cell_is_recorded_whole_and_first(interpreter, cli, home):
    run = interpreter(env={"TOKEN": "canary-token"})
    code = f"# {'a' * 4088}canary-token{'b' * 5000}\nprint('ran')"
    assert run(code).text == "ran"
    records = [json.loads(line) for line in cli("audit", "show", "--json").stdout.splitlines()]
    cells, result = [r for r in records if r["action"] == "cell"], records[-1]
    assert "".join(r["target"] for r in cells) == code.replace("canary-token", "[$TOKEN]")
    assert (result["id"], result["stdout"]) == (cells[0]["id"], "ran\n")


def test_a_cell_that_cannot_be_recorded_does_not_run(interpreter, ws, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    run = interpreter()
    run("open('first', 'w').close()")
    with monkeypatch.context() as patch:
        patch.setattr("jail.features.audit.storage.log.shared", full)
        assert "audit log" in run("open('second', 'w').close()").text
    assert (ws / "first").exists() and not (ws / "second").exists()
