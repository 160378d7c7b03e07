"""Ctrl-Z, `fg`, and CPU limits that no cgroup holds, as a person at a shell meets them."""

import shlex
import signal
import subprocess
import time

import psutil
import pytest
from support import JAIL, PYTHON, eventually, holding, marker, without_cgroups
from terminal import COMMAND

import jail

EDITOR = """
import os, select, signal, sys, termios, tty
modes = termios.tcgetattr(0)
def again(*_):
    signal.signal(signal.SIGTSTP, signal.SIG_DFL); signal.raise_signal(signal.SIGTSTP)
if sys.argv[1] == "handler":
    signal.signal(signal.SIGTSTP, again); print("ready")
    while not select.select([0], [], [], 0.05)[0]: pass  # Python can miss a signal before a wait.
    input()
else:
    tty.setraw(0); print("ready", flush=True); os.read(0, 1)
    termios.tcsetattr(0, termios.TCSANOW, modes); print("tidied", flush=True)
    os.kill(0 if sys.argv[1] == "group" else os.getpid(), getattr(signal, sys.argv[2]))
open("went-on", "w")
"""
NO_CGROUPS = shlex.join(without_cgroups())


def suspends_and_resumes(terminal, ws, line):
    (ws / "editor.py").write_text(EDITOR)
    terminal.type(f"{line}\n")
    terminal.expect("ready")
    terminal.type("\x1a")
    shown = terminal.expect(r"Stopped[\s\S]*outer> ")
    assert not (ws / "went-on").exists() and ("tidied" in shown or "handler" in line)
    terminal.type("fg; echo status=$?\n")
    terminal.expect("editor.py")
    assert eventually(lambda: terminal.type("\n") or (ws / "went-on").exists())
    terminal.expect("status=0")


@pytest.mark.parametrize("way", ["group SIGTSTP", "self SIGTSTP", "self SIGSTOP", "handler"])
@pytest.mark.parametrize("start", ["", f"{COMMAND} run -p dev"], ids=["outside", "jail"])
def test_a_command_that_suspends_itself_gives_the_prompt_back(terminal, ws, start, way):
    suspends_and_resumes(terminal, ws, f"{start} {PYTHON} editor.py {way}")


def test_in_a_named_jail_too(terminal, ws, named):
    named()
    suspends_and_resumes(terminal, ws, f"{COMMAND} exec work {PYTHON} editor.py group SIGTSTP")


def test_a_script_that_runs_jail_stops_with_it(terminal, ws):
    line = f"sh -c '{COMMAND} run -p dev {PYTHON} editor.py group SIGTSTP; exit $?'"
    suspends_and_resumes(terminal, ws, line)


def test_a_handler_below_a_script_runs_first(terminal, ws):
    handler = "lambda *_: open('handled', 'w')"
    code = f"import signal, time\nsignal.signal(signal.SIGTSTP, {handler}); print('ready')\n"
    code += "for _ in range(1200): time.sleep(0.05)"  # Python can miss a signal just before a wait.
    (ws / "pager.py").write_text(code)
    terminal.type(f"{COMMAND} run -p dev sh -c '{PYTHON} pager.py; :'\n")
    terminal.expect("ready")
    terminal.type("\x1a")
    terminal.expect(r"Stopped[\s\S]*outer> ")
    terminal.type("fg\n")
    assert eventually((ws / "handled").exists)


def test_keys_arrive_after_a_running_job_is_brought_forward(terminal, ws):
    terminal.type(f"{COMMAND} run -p dev sh -c 'echo re$0; read key; echo got-$key' ady &\n")
    terminal.expect("ready")
    terminal.type("fg\n")
    terminal.expect("read key")
    terminal.type("x\n")
    terminal.expect("got-x")


def test_without_ctrl_z_a_command_stops_no_process_of_the_host_but_jail(terminal):
    mark = marker()
    terminal.type(f"sh -c '{COMMAND} run -p dev sh -c \"kill -STOP \\$\\$\"; : {mark}'\n")
    script = eventually(lambda: holding(mark))[0]
    assert eventually(lambda: [each.status() for each in script.children()] == ["stopped"])
    assert script.status() == "sleeping"
    script.children()[0].resume()
    terminal.expect("outer> ")


def test_without_a_terminal_a_stopped_command_meets_its_timeout(cli):
    assert cli("run", "-p", "dev", "--timeout", "1", "sh", "-c", "kill -STOP $$").returncode == 124
    with jail.Jail("dev") as j, j.spawn(["sh", "-c", "kill -TSTP 0"], terminal=True) as process:
        assert process.wait(30) == 0  # As on any terminal that has no shell.


SPIN = "import time\nwhile time.process_time() < 0.6: pass"


@pytest.mark.parametrize("shell", ["bash --norc", "sh -c 'sh -c \"bash --norc; :\"; :'"])
def test_a_cpu_limit_does_not_show_as_a_stopped_job(terminal, ws, shell):
    (ws / "spin.py").write_text(SPIN)
    terminal.type(f"{NO_CGROUPS} {COMMAND} run -p dev --cpus 0.2 --env PS1=inner: {shell}\n")
    terminal.expect(r"\n(?!outer).*(inner:|[$#] )$")
    terminal.type(f"{PYTHON} spin.py; echo status=$?\n")
    shown = terminal.expect(r"status=\d+", patience=60)
    assert shown.endswith("status=0") and "Stopped" not in shown


def test_ctrl_z_reaches_a_job_that_the_limit_has_paused(terminal):
    mark = marker()
    terminal.type(f"{NO_CGROUPS} {COMMAND} shell --cpus 0.05\n")
    terminal.expect(r"\(jail\) \$ ")
    terminal.type(f"sh -c 'while :; do :; done' {mark}\n")
    assert eventually(lambda: any(each.status() == "stopped" for each in holding(mark)))
    terminal.type("\x1a")
    terminal.expect(r"Stopped[\s\S]*\(jail\) \$ ")


def test_a_suspended_command_stays_stopped_when_its_pause_ends(ws):
    script = "echo up; while :; do echo >> counted; done"
    command = [*without_cgroups(), *JAIL, "run", "-p", "dev", "--cpus", "0.1", "sh", "-c", script]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **streams, process_group=0) as outer:
        outer.stdout.readline()
        (caller,) = psutil.Process(outer.pid).children()
        try:
            (shell,) = (each for each in caller.children(True) if each.name() == "sh")
            for _ in range(3):
                assert eventually(lambda: shell.status() == "stopped")
                caller.send_signal(signal.SIGTSTP)
                assert eventually(lambda: caller.status() == "stopped")
                time.sleep(0.5)
                size = (ws / "counted").stat().st_size
                time.sleep(1)
                assert (ws / "counted").stat().st_size == size
                caller.resume()
                assert eventually(lambda size=size: (ws / "counted").stat().st_size > size)
        finally:
            caller.kill()
