import itertools
import shutil
import subprocess
import time

import psutil
import pytest
from support import JAIL, PYTHON, holding, marker, need, sh

import jail

CONCURRENCY = """
import asyncio, http.server, multiprocessing, threading, urllib.request
server = http.server.HTTPServer(("localhost", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
async def main():
    page = await asyncio.to_thread(urllib.request.urlopen, f"http://localhost:{server.server_port}/README.md")
    child = await asyncio.create_subprocess_exec("echo", "child", stdout=-1)
    print(page.read(), (await child.communicate())[0])
asyncio.run(main())
with multiprocessing.Pool(2) as pool:
    print(pool.map(abs, [-1, -2]))
"""


def test_threads_pools_children_and_loopback_servers():
    result = jail.run([PYTHON, "-c", CONCURRENCY], "dev", text=True)
    assert result.stdout == "b'TODO: write\\n' b'child\\n'\n[1, 2]\n"
    need(shutil.which("node"), "node")
    node = "process.stdout.write(require('child_process').execSync('echo hi'))"
    result = jail.run(["node", "-e", node], "dev")
    assert (result.stdout, result.denials) == (b"hi\n", [])


def test_shell_habits(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "odd dir"))
    script = (
        "set -e; f=$(mktemp); cat > $f <<END\nhere\nEND\ncat <(cat $f) > /dev/stdout; whoami >&2"
    )
    done = cli("run", "-p", "dev", "bash", "-c", script)
    assert (done.returncode, done.stdout) == (0, "here\n") and done.stderr.strip() not in (
        "",
        "root",
    )
    with open(tmp_path / "out", "w") as file:
        subprocess.run([*JAIL, "run", "-p", "dev", "bash", "-c", script], stdout=file, check=True)
    assert (tmp_path / "out").read_text() == "here\n"


def test_a_detached_grandchild_holding_stdout_delays_nothing(cli):
    mark = marker()
    script = f"setsid sleep {mark} & echo done"
    assert cli("run", "-p", "dev", "sh", "-c", script).stdout == sh(script).stdout == "done\n"
    assert not holding(mark)
    with jail.Jail("dev") as j:
        assert j.run(["sh", "-c", "yes & sleep 0.1"]).exit_code == 0


def test_a_closed_pipe_ends_it_quietly():
    done = subprocess.run(
        ["sh", "-c", '"$@" run -p dev yes | head -1', "sh", *JAIL], capture_output=True
    )
    assert (done.stdout, done.stderr) == (b"y\n", b"")


def test_a_gigabyte_streams_in_constant_memory():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with subprocess.Popen([*JAIL, "run", "-p", "dev", "cat"], **pipes) as process:
        for _ in range(1024):
            process.stdin.write(bytes(1 << 20))
        time.sleep(0.1)
        assert psutil.Process(process.pid).memory_info().rss < 100 << 20
    assert process.returncode == 0


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("place", ["ws", "elsewhere"])
def test_nested_rules_in_any_order(cli, tmp_path, order, place):
    (top := tmp_path / place / "A").joinpath("B/C").mkdir(parents=True)
    (top / "hidden").write_text("canary")
    (top / "B/shown").write_text("shown\n")
    rules = [("--hide", top), ("--read", top / "B"), ("--write", top / "B/C")]
    script = f"cd {top}; cat hidden B/shown; for d in . B B/C; do touch $d/new && echo $d; done"
    options = [word for index in order for word in rules[index]]
    assert cli("run", "-p", "dev", *options, "sh", "-c", script).stdout == "shown\nB/C\n"
    assert [path.parent.name for path in top.rglob("new")] == ["C"]


def test_links_for_the_workspace_and_for_hidden_paths(ws, tmp_path):
    (alias := tmp_path / "alias").symlink_to(ws)
    (ws / "real").write_text("canary")
    (ws / "link").symlink_to("real")
    (ws / "dangling").symlink_to("nowhere")
    result = sh(
        f"cat link real {alias}/real {alias}/README.md", workspace=alias, hide=["link", "dangling"]
    )
    assert (result.stdout, result.warnings) == ("TODO: write\n", [])


def test_sh_is_allowed_through_its_link():
    result = sh("echo builtin; cat README.md; id", "review", allow_exec=["sh"])
    assert result.stdout == "builtin\nTODO: write\n" and "denied" in result.stderr
