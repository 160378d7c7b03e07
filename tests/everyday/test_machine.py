"""Commands find the machine that they expect."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import need, sh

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
