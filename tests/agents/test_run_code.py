"""`Interpreter` and `AsyncInterpreter`, with a real kernel."""

import asyncio
import importlib.util
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import need

import jail
from jail.agents import AsyncInterpreter, Interpreter

OURS = [sys.prefix, sys.base_prefix]
# It ends only if the host has seen its output while it was still running.
WAITS = """
import os, time
print('waiting', end='', flush=True)
while not os.path.exists('go'): time.sleep(0.01)
'went'
"""
FOREVER = "print('in', flush=True)\nwhile True: pass"


@pytest.fixture(autouse=True)
def _extra():
    need(importlib.util.find_spec("ipykernel"), "the python extra")


@pytest.fixture
def python():
    with jail.Jail("dev", read=OURS) as j, Interpreter(j, max_output=10_000) as interpreter:
        yield interpreter


def test_value_logs_error_and_results_come_apart(python, ws):
    cell = python.run_code("import sys; print('out'); print('err', file=sys.stderr); 6 * 7")
    assert (cell.value, cell.stdout, cell.stderr, cell.error) == ("42", "out\n", "err\n", None)
    cell = python.run_code("!echo child >&2")
    assert "child" in cell.output and cell.value is None

    cell = python.run_code("print('before'); {}['key']")
    assert (cell.error.name, cell.error.value, cell.stdout) == ("KeyError", "'key'", "before\n")
    assert "Traceback" in cell.error.traceback and "\x1b" not in cell.error.traceback

    seen = []
    code = """
from IPython.display import HTML, JSON
import matplotlib.pyplot as plt
plt.plot([1]); plt.show(); display(HTML('<b>é</b>')); JSON({'a': [1]})
"""
    cell = python.run_code(code, on_result=seen.append)
    figure, page, value = cell.results
    assert figure.png.startswith(b"\x89PNG") and page.html == "<b>é</b>" and not page.is_value
    assert (value.json, value.is_value, seen) == ({"a": [1]}, True, list(cell.results))
    assert not cell.truncated

    pieces = []
    cell = python.run_code("print('x' * 10**6); HTML('é' * 2**21)", on_stdout=pieces.append)
    assert (len(cell.stdout), len("".join(pieces))) == (10_000, 10**6 + 1)
    assert cell.truncated == ("output", "results", "stdout") and cell.results[0].html is None

    cell = python.run_code(WAITS, on_stdout=lambda _: (ws / "go").touch(), timeout=20)
    assert cell.value == "'went'"


def test_each_way_to_be_stopped(python):
    python.run_code("kept = 7")
    cell = python.run_code(FOREVER, timeout=0.2)
    assert (cell.status, cell.error.name) == ("timeout", "Timeout")
    with pytest.raises(ZeroDivisionError):
        python.run_code(FOREVER, on_stdout=lambda _: 1 / 0)
    with pytest.raises(RuntimeError, match="its own interpreter"):
        python.run_code(FOREVER, on_stdout=python.run_code)
    chatter = "import time\nwhile True: print('x', flush=True); time.sleep(0.01)"
    assert python.run_code(chatter, timeout=0.5, on_stdout=lambda _: time.sleep(0.3)).error
    assert python.run_code("kept").value == "7"

    running = threading.Event()
    with ThreadPoolExecutor() as threads:
        future = threads.submit(python.run_code, FOREVER, on_stdout=lambda _: running.set())
        assert running.wait(20)
        python.close()
    assert future.result().error.name == "Cancelled"
    assert python.run_code("kept").error.name == "NameError"
    assert python.run_code("exit()").error.name == "KernelEnded"
    assert [python.run_code("1").restarted for _ in range(2)] == [True, False]


def test_async_callbacks_run_on_the_loop_and_cancelling_keeps_variables(ws):
    async def go(_):
        await asyncio.sleep(0)
        (ws / "go").touch()

    async def main():
        async with jail.AsyncJail("dev", read=OURS) as j, AsyncInterpreter(j) as python:
            assert (await python.run_code(WAITS, on_stdout=go, timeout=20)).value == "'went'"
            running = asyncio.Event()
            task = asyncio.create_task(python.run_code(FOREVER, on_stdout=lambda _: running.set()))
            await running.wait()
            task.cancel()
            with pytest.raises(RuntimeError, match="its own interpreter"):
                await python.run_code(FOREVER, on_stdout=python.run_code)
            assert (await python.run_code("os.name")).value == "'posix'"

    asyncio.run(main())


def test_bad_input_and_a_jail_without_python():
    with jail.Jail("reader") as j:
        python = Interpreter(j)
        with pytest.raises(jail.ProfileError, match="timeout"):
            python.run_code("1", timeout=0)
        with pytest.raises(TypeError, match="AsyncInterpreter"):
            python.run_code("1", on_stdout=asyncio.sleep)
        with pytest.raises(jail.SetupError, match="ipykernel"):
            python.run_code("1")
