"""Other distributions' layouts, built in a mount namespace, with real jails inside."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import need

from jail.plan import elf
from jail.plan.host import Host


def test_home_is_a_link(cli, home):
    for name in ("project", "data"):
        (home / name).mkdir()
        (home / name / "file").write_text(f"{name}\n")
    silverblue = ["bwrap"]
    for entry in Path("/").iterdir():
        if entry.is_symlink():
            silverblue += ["--symlink", os.readlink(entry), entry]
        elif entry.is_dir() and entry.name not in ("home", "var", "lost+found"):
            silverblue += ["--dev-bind", entry, entry]
    for entry in Path("/home").iterdir():  # jail may be installed in one of these.
        silverblue += ["--bind", entry, f"/var{entry}"]
    silverblue += ["--bind", "/var/tmp", "/var/tmp", "--bind", home, "/var/home/someone"]
    silverblue += ["--symlink", "var/home", "/home", "--setenv", "HOME", "/home/someone"]
    silverblue += ["--chdir", "/home/someone/project"]
    script = "touch ~/mine; cat /home/someone/*/file"
    done = cli("run", "-p", "dev", "sh", "-c", script, under=silverblue)
    assert (done.stdout, done.stderr) == ("project\n", "")
    options = ("-p", "dev", "--read", "/home/someone/data")
    done = cli("run", *options, "sh", "-c", script, under=silverblue)
    assert (done.stdout, done.stderr) == ("data\nproject\n", "") and not (home / "mine").exists()


@pytest.fixture
def loader():
    return os.path.realpath(elf.needs(Host(), shutil.which("cat")).loader)


def test_the_loader_lies_apart_from_libc(cli, loader, tmp_path):
    """As on Fedora for arm64. Here the name that programs ask for becomes a copy of the loader."""
    asked = Path(elf.needs(Host(), shutil.which("cat")).loader)
    if asked.parent.resolve() in Path(loader).parents[1:]:
        pytest.skip("the loader's link shares its directory with the rest of the system")
    (apart := tmp_path / "lib64").mkdir()
    shutil.copy(loader, apart / asked.name)
    under = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", apart, asked.parent.resolve()]
    assert cli("run", "cat", "README.md", under=under).stdout == "TODO: write\n"


def test_a_path_entry_inside_the_library_directory(cli, loader, tmp_path):
    """As with Fedora's ccache and Arch's Java. The libraries load, and its programs do not."""
    inside = f"{os.path.dirname(loader)}/gconv"
    need(os.path.isdir(inside) and shutil.which("gcc"), "glibc's gconv directory and gcc")
    (tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("true"), tmp_path / "bin/other")
    source = "#include <sys/mman.h>\n#include <fcntl.h>\nint main(int n, char **v) {"
    source += "return mmap(0, 1, PROT_EXEC, MAP_PRIVATE, open(v[1], 0), 0) == MAP_FAILED; }"
    subprocess.run(["gcc", "-xc", "-o", tmp_path / "map", "-"], input=source.encode(), check=True)
    under = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", tmp_path / "bin", inside]

    def maps(path):
        command = ("run", "--allow-exec", tmp_path / "map", tmp_path / "map", f"{inside}/other")
        return cli(*command, under=[*under, "--setenv", "PATH", path]).returncode

    assert (maps("/usr/bin"), maps(f"/usr/bin:{inside}")) == (0, 1)
