import shutil
import termios

from support import PYTHON, eventually, marker, need, sleeping
from terminal import COMMAND


def test_a_shell_has_job_control_and_follows_resizing(terminal):
    before, mark = termios.tcgetattr(terminal.slave), marker()
    terminal.type(f"{COMMAND} shell\n")
    terminal.expect(r"\(jail\) \$ ")
    terminal.resize(40, 120)
    terminal.type("while stty size | grep -q 80; do sleep 0.05; done; stty size; echo $TERM\n")
    terminal.expect(r"40 120\s+xterm")
    terminal.type(f"sleep {mark}\n")
    assert eventually(lambda: sleeping(mark))
    terminal.type("\x1a")
    terminal.expect(r"Stopped[\s\S]*\(jail\) \$ ")
    terminal.type("fg\n")
    assert eventually(lambda: sleeping(mark)[0].status() == "sleeping")
    terminal.type("\x03")
    terminal.expect(r"\(jail\) \$ ")
    terminal.type("exit $?\n")
    terminal.expect("outer> ")
    terminal.type("echo status=$?\n")
    terminal.expect("status=130")
    assert termios.tcgetattr(terminal.slave) == before


def test_ctrl_z_suspends_a_plain_command_to_the_outer_shell(terminal):
    mark = marker()
    terminal.type(f"{COMMAND} run -p dev sleep {mark}\n")
    assert eventually(lambda: sleeping(mark))
    terminal.type("\x1a")
    terminal.expect(r"Stopped[\s\S]*outer> ")
    assert eventually(lambda: sleeping(mark)[0].status() == "stopped")
    terminal.type("fg; echo status=$?\n")
    assert eventually(lambda: sleeping(mark)[0].status() == "sleeping")
    terminal.type("\x03")
    terminal.expect("status=130")


def test_a_full_screen_editor(terminal, ws):
    need(shutil.which("nano"), "nano")
    terminal.type(f"{COMMAND} run -p dev nano note\n")
    terminal.expect("Exit")
    terminal.type("typed inside\x0f")
    terminal.expect("Write")
    terminal.type("\r\x18")
    terminal.expect("outer> ")
    assert (ws / "note").read_text() == "typed inside\n"


def test_a_pipe_beside_the_terminal_stays_exact(terminal, ws):
    terminal.type(f"{COMMAND} run -p dev sh -c 'test -t 2 && echo a; test -t 1 || echo b' > out\n")
    terminal.expect("outer> ")
    terminal.type(f"printf 'x\\n' | {COMMAND} run cat\n")
    terminal.expect(r"\nx\r\nouter> ")
    assert (ws / "out").read_bytes() == b"a\nb\n"


def test_nothing_can_be_typed_into_the_outer_shell(terminal, ws):
    (ws / "inject.py").write_text("""
import fcntl, os, termios
for fd in (0, 1, 2, os.open("/dev/tty", os.O_RDWR)):
    try:
        for key in b"touch typed\\n": fcntl.ioctl(fd, termios.TIOCSTI, bytes([key]))
    except PermissionError: print("blocked")
""")
    terminal.type(f"{COMMAND} run -p dev {PYTHON} inject.py\n")
    assert terminal.expect("outer> ").count("blocked") == 4
    terminal.type("echo over$?\n")
    terminal.expect("over0")
    assert not (ws / "typed").exists()
