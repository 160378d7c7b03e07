"""Commands find the machine that they expect."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import git, make_repository, need, py, sh

import jail

GARBAGE = """
class M {
    static Object[] kept = new Object[64];
    public static void main(String[] arguments) {
        for (int i = 0; i < 3000; i++) kept[i % 64] = new byte[1 << 20];
        System.out.println(Runtime.getRuntime().maxMemory() >> 20);
    }
}
"""
NAMING = """
import ctypes, os, threading
libc, done = ctypes.CDLL(None), threading.Event()
(thread := threading.Thread(target=done.wait, daemon=True)).start()
path = f"/proc/self/task/{thread.native_id}/comm"
print(libc.pthread_setname_np(ctypes.c_ulong(thread.ident), b"worker"), open(path).read().strip())
try:
    with open(path, "wb") as file:
        file.write(b"cuda")
except OSError:
    pass
print(open(path).read().strip())
"""


def outside(*command):
    need(shutil.which(command[0]), command[0])
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_lscpu_works():
    command = ["lscpu", "--parse=CPU,CORE,SOCKET,CACHE"]
    assert jail.run(command, "dev", text=True).stdout == outside(*command)
    assert sh("ls /sys /sys/devices/system").stdout.split() == [
        *("/sys:", "devices"),
        *("/sys/devices/system:", "cpu"),
    ]
    assert jail.run(["ls", "/sys"]).exit_code != 0


def test_the_zone_locale_and_shell_are_the_users(monkeypatch):
    for name, value in {"TZ": "Asia/Tokyo", "LC_TIME": "POSIX", "SHELL": "/bin/bash"}.items():
        monkeypatch.setenv(name, value)
    done = sh('date +%z; echo $LC_TIME $SHELL; getent passwd "$USER" | cut -d: -f7')
    assert done.stdout.split() == ["+0900", "POSIX", "/bin/bash", "/bin/bash"]
    monkeypatch.setenv("TZ", "XYZ-3:30")
    assert sh("date +%z").stdout == "+0330\n"


@pytest.mark.parametrize("variable", [None, "TERMINFO", "TERMINFO_DIRS"])
@pytest.mark.parametrize("profile", ["dev", "agent"])
def test_the_terminal_s_own_description_comes_along(home, monkeypatch, variable, profile):
    directory = home / ("app" if variable else ".terminfo")
    Path("source").write_text("brandnew|a new terminal,\n\tcolors#77,\n")
    outside("tic", "-o", directory, "source")
    (directory / "b/bystander").write_text("canary")
    monkeypatch.setenv(variable or "UNUSED", str(directory))
    monkeypatch.setenv("TERM", "brandnew")
    assert sh("tput -T brandnew colors; cat ~/.terminfo/b/by*", profile).stdout == "77\n"
    monkeypatch.setenv("TERM", "bystander")
    assert sh("cat ~/.terminfo/b/by*", profile).stdout == ""


@pytest.mark.parametrize("setting", ["EDITOR", "VISUAL", "GIT_EDITOR", "core.editor"])
def test_git_opens_the_user_s_editor(home, ws, monkeypatch, setting):
    for name in ("EDITOR", "VISUAL"):
        monkeypatch.delenv(name, raising=False)
    (editor := home / "my editor").write_text('#!/bin/sh\necho "$1" > "$2"\n')
    editor.chmod(0o755)
    make_repository(ws)
    monkeypatch.setenv("EMAIL", "alice@example.com")
    git("config", "--global", "user.name", "Alice")
    if setting == "core.editor":
        git("config", "--global", setting, "sed -i 1s/^/edited/")
    else:
        monkeypatch.setenv(setting, f"'{editor}' edited")
    done = sh("TERM=xterm git commit -q --allow-empty && git log -1 --format=%s")
    assert done.stdout == "edited\n", done.stderr


def test_man_finds_its_configuration():
    assert sh("manpath -q").stdout == outside("manpath", "-q")


def test_root_has_a_name():
    assert sh("getent passwd 0 | cut -d: -f1; getent group 0").stdout == "root\nroot:x:0:\n"


@pytest.mark.slow
def test_a_jvm_fits_the_memory_limit():
    Path("M.java").write_text(GARBAGE)
    outside("javac", "M.java")
    done = jail.run(["java", "M"], "dev", memory="512M")
    assert done.exit_code == 0 and 200 < int(done.stdout) <= 256
    chosen = jail.run(["java", "-Xms300m", "-Xmx300m", "M"], "dev", memory="512M")
    assert 256 < int(chosen.stdout) <= 300


def test_node_fits_the_memory_limit_quietly():
    need(shutil.which("node"), "node")
    heap = ["-p", "v8.getHeapStatistics().heap_size_limit >> 20"]
    done = jail.run(["node", *heap], "dev", memory="512M")
    assert 256 <= int(done.stdout) < 512 and done.stderr == b""
    chosen = jail.run(["node", "--max-old-space-size=900", *heap], "dev", memory="512M")
    assert int(chosen.stdout) >= 900


def test_thread_pools_count_the_jails_cpus():
    assert sh("nproc", cpus=0.5).stdout == "1\n"
    assert sh("nproc", cpus=1024).stdout == outside("nproc")


@pytest.mark.slow
def test_maven_starts():
    version = outside("mvn", "-B", "-v").splitlines()[0]
    assert sh("mvn -B -v").stdout.splitlines()[0] == version


def test_another_thread_can_be_named(profile):
    assert py(NAMING).stdout.split() == ["0", "worker", "worker"]
    with_device = profile('[files]\ndevices = ["/dev/zero"]')
    assert py(NAMING, with_device).stdout.split() == ["0", "worker", "cuda"]
    assert sh("echo made > file; cat file", with_device).stdout == "made\n"


@pytest.mark.parametrize(
    "path",
    ["self/mem", "self/oom_score_adj", "1/task/1/comm", "self/task/1/comm", "sys/kernel/hostname"],
)
def test_the_rest_of_proc_stays_read_only(path):
    code = f"import ctypes; print(ctypes.CDLL(None).open(b'/proc/{path}', 2))"
    assert py(code).stdout == "-1\n"


def test_an_open_that_is_stopped_still_cannot_make_a_set_id_file(profile):
    code = "import os; os.open('made', os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o4666)"
    done = py(code, profile('[files]\ndevices = ["/dev/zero"]'))
    assert "PermissionError" in done.stderr and not Path("made").exists()


def test_another_id_is_refused_as_for_any_user():
    code = """
import errno, os
calls = [
    lambda id: os.chown("README.md", id, -1),
    lambda id: os.chown("README.md", -1, id, dir_fd=os.open(".", os.O_RDONLY)),
    lambda id: os.setresuid(-1, -1, id),
    lambda id: os.setregid(id, -1),
]
for call, own in zip(calls, [os.getuid(), os.getgid()] * 2):
    call(own)
    try:
        call(0)
    except OSError as error:
        print(errno.errorcode[error.errno])
"""
    assert py(code).stdout.split() == ["EPERM"] * 4
