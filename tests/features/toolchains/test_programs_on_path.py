"""Programs that people install under their home, in real jails."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from planting import follow
from support import PYTHON, need, sh

import jail

ORIGINAL_ENVIRONMENT = dict(os.environ)  # It says where npm finds packages.


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def put_on_path(monkeypatch, *directories):
    monkeypatch.setenv("PATH", ":".join([*map(str, directories), os.environ["PATH"]]))


def test_a_shim_does_not_fall_back_to_the_system_s_program(home, monkeypatch):
    write_script(manager := home / ".local/bin/mise", "echo managed")
    (shims := home / ".local/share/mise/shims").mkdir(parents=True)
    (shims.parent / "installs").mkdir()
    (shims / "python3").symlink_to(manager)
    put_on_path(monkeypatch, shims, manager.parent)
    assert jail.run(["python3", "-V"], "dev").stdout == b"managed\n"
    assert sh("python3 -V").stdout == "managed\n"
    hidden = sh("python3 -V", hide=[manager])
    assert hidden.stdout.startswith("Python 3")
    assert any(warning.startswith("python3 is /") for warning in hidden.warnings)


def test_the_jail_can_still_install_into_its_own_home(home, monkeypatch):
    write_script(home / "go/bin/tool", "echo host")
    put_on_path(monkeypatch, home / "go/bin")
    assert sh("mkdir -p ~/go/bin && touch ~/go/bin/new && tool").stdout == "host\n"
    assert not (home / "go/bin/new").exists()


def test_a_script_shows_nothing_else_of_its_project_until_the_hint_is_followed(home, monkeypatch):
    write_script(tool := home / "app/bin/tool", f"cat {home}/app/lib/data")
    for name in ("lib/data", "lib/.env", "release/signing.key", "share/customers.csv"):
        (home / "app" / name).parent.mkdir(exist_ok=True)
        (home / "app" / name).write_text(f"canary in {name}")
    (home / "bin").mkdir()
    (home / "bin/tool").symlink_to(tool)
    put_on_path(monkeypatch, home / "bin")
    assert sh(f"grep -rl canary {home}/").stdout == ""
    option, path = sh("tool").hints[0].fix
    assert option == "--read" and sh("tool", read=[path]).stdout == "canary in lib/data"


def test_a_run_path_gives_only_libraries(home, monkeypatch):
    need(shutil.which("cc"), "cc")
    (app := home / "app").mkdir()
    build = """mkdir bin lib; echo canary > lib/notes
        echo 'int n(void){return 42;}' | cc -shared -fPIC -xc - -o lib/libn.so.1
        ln -s libn.so.1 lib/libn.so
        echo 'int n(void); int main(){return n();}' |
            cc -xc - -Llib -ln '-Wl,-rpath,$ORIGIN/../lib' -o bin/tool"""
    subprocess.run(["sh", "-ec", build], cwd=app, check=True)
    put_on_path(monkeypatch, app / "bin")
    assert sh(f"tool; echo $?; cat {app}/lib/notes").stdout == "42\n"


@pytest.mark.parametrize("name", ["uname", "it's $(x)"])
def test_no_other_program_runs_for_one_that_an_earlier_jail_could_write(
    cli, home, monkeypatch, name
):
    write_script(home / "tools/bin" / name, "echo mine")
    write_script(home / "other" / name, "echo other")
    put_on_path(monkeypatch, home / "tools/bin", home / "other")
    sh("true", workspace=home / "tools")
    refused = jail.run([name], "dev", text=True)
    assert (refused.exit_code, refused.stdout) == (126, "")
    assert jail.run([name], "dev", read=[home / "tools"]).stdout == b"mine\n"
    follow(cli, refused.stderr)
    assert jail.run([name], "dev").stdout == b"mine\n"


def test_a_relative_entry_of_path_finds_the_same_program(ws, monkeypatch):
    write_script(ws / "node_modules/.bin/uname", "echo mine")
    put_on_path(monkeypatch, "node_modules/.bin")
    done = jail.run(["uname"], "dev")
    assert (done.stdout, done.warnings) == (b"mine\n", [])
    assert jail.run(["uname"], allow_exec=["uname"]).stdout == b"Linux\n"


@pytest.fixture
def uv():
    found = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    need(found, "uv")
    return found


@pytest.fixture
def wheel(tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "hi-1-py3-none-any.whl", "w") as archive:
        archive.writestr("hi.py", "def main(): print('hi')")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: hi\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nhi = hi:main\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"hi-1.dist-info/{name}", text)
    return wheel


def test_what_uv_installs_in_the_jail_runs_by_name(uv, wheel, home, monkeypatch):
    write_script(home / ".local/bin/hi", "echo host")
    put_on_path(monkeypatch, home / ".local/bin")
    install = f"{uv} tool install -q --offline -p {PYTHON} {wheel} && hi"
    assert sh(install, "agent", read=[uv, wheel]).stdout == "hi\n"
    assert sh("hi", "agent").stdout == "hi\n" and sh("hi").stdout == "host\n"


def test_a_tool_that_uv_installed(uv, wheel, home, monkeypatch):
    install = [uv, "tool", "install", "-q", "--offline", "-p", PYTHON, wheel]
    subprocess.run(install, check=True, env={"HOME": str(home)})
    put_on_path(monkeypatch, home / ".local/bin")
    assert sh("hi; cat ~/.local/share/uv/tools/hi/uv-receipt.toml").stdout == "hi\n"


@pytest.mark.slow
def test_pnpm_adds_to_what_the_host_installed(ws, home, tmp_path, monkeypatch):
    need(shutil.which("npm"), "npm")
    install = ["npm", "install", "-g", "--silent", "--prefix", home / ".npm-global", "pnpm@10"]
    subprocess.run(install, check=True, env=ORIGINAL_ENVIRONMENT)
    put_on_path(monkeypatch, home / ".npm-global/bin")
    monkeypatch.delenv("CI", raising=False)
    for name in "ab":
        (manifest := tmp_path / "package.json").write_text(f'{{"name":"{name}","version":"1.0.0"}}')
        with tarfile.open(ws / f"{name}.tgz", "w:gz") as archive:
            archive.add(manifest, "package/package.json")
    (ws / "package.json").write_text("{}")
    subprocess.run(["pnpm", "add", "--offline", "./a.tgz"], check=True)
    result = sh("pnpm add --offline ./b.tgz")
    assert result.exit_code == 0, result.stdout + result.stderr
    assert (ws / "node_modules/b/package.json").exists()
    subprocess.run(["pnpm", "remove", "b"], check=True)
