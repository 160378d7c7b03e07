import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import PYTHON, need, sh, tree

import jail


def install_python(prefix):
    """A relocated copy of the system's Python, laid out as pyenv and uv do it."""
    real = Path(PYTHON).resolve()
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(real, prefix / "bin")
    (prefix / "bin/python3").symlink_to(real.name)
    library = real.parent.parent / "lib" / real.name
    skipped = shutil.ignore_patterns("__pycache__", "test", "config-*", "EXTERNALLY-MANAGED")
    shutil.copytree(library, prefix / "lib" / real.name, ignore=skipped, symlinks=True)
    return prefix / "bin/python3"


@pytest.mark.parametrize("root", [".pyenv/versions/3", ".local/share/uv/python/cpython-3"])
def test_a_venv_whose_interpreter_is_under_home(home, profile, root):
    subprocess.run(
        [install_python(home / root), "-m", "venv", "--without-pip", ".venv"], check=True
    )
    secrets = [home / root / "token", (home / root).parent / "token"]
    for secret in secrets:
        secret.write_text("canary")
    script = f".venv/bin/python -c 'import os; print(os.__file__)'; cat {secrets[0]} {secrets[1]}"
    result = sh(script)
    assert result.stdout.startswith(str(home / root)) and "canary" not in result.stdout
    assert sh(f"touch {home / root}/bin/x").exit_code != 0
    assert sh(script, profile("files.toolchains = false")).stdout == ""
    assert sh(script, hide=[home / root]).stdout == ""


def test_a_venv_in_a_subdirectory_gets_its_interpreter(home):
    python = install_python(home / ".local/share/uv/python/cpython-3")
    Path("api").mkdir()
    for _ in range(3):  # Until both the walk and the plan are remembered.
        sh("true", "agent")
    subprocess.run([python, "-m", "venv", "--without-pip", "api/.venv"], check=True)
    done = sh("api/.venv/bin/python -c 'import sys; print(sys.base_prefix)'", "agent")
    assert done.stdout == f"{python.parent.parent}\n"


def test_a_venv_whose_interpreter_is_left_out_is_kept_and_the_hint_works(ws, home):
    python = install_python(home / "conda/envs/client")
    subprocess.run([python, "-m", "venv", "--without-pip", "api/.venv"], check=True)
    before = tree(ws)
    done = sh(f"cat {python}; rm -rf api/.venv")
    assert done.stdout == "" and tree(ws) == before
    granted = shlex.split(done.warnings[0].partition(" --read ")[2])
    done = sh("api/.venv/bin/python -c 'print(1)' && rm -rf api/.venv", read=granted)
    assert (done.stdout, done.exit_code, done.warnings) == ("1\n", 0, [])


def test_a_venv_link_to_anything_else_earns_nothing(ws, home):
    (home / "private/bin").mkdir(parents=True)
    (target := home / "private/bin/python3.11").write_text("canary")
    target.chmod(0o755)
    (ws / ".venv/bin").mkdir(parents=True)
    (ws / ".venv/bin/python").symlink_to(target)
    assert sh("cat .venv/bin/python").stdout == ""


def test_node_from_nvm(home, monkeypatch):
    need(shutil.which("node"), "node")
    (directory := home / ".nvm/versions/node/v20/bin").mkdir(parents=True)
    shutil.copy(shutil.which("node"), directory)
    (home / ".nvm/.npmrc").write_text("canary")
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    assert sh("node -p process.execPath; cat ~/.nvm/.npmrc").stdout == f"{directory}/node\n"


def test_cargo_from_rustup(ws, home, monkeypatch):
    """Rustup's layout, with the toolchain that this machine has behind it."""
    real = shutil.which("cargo", path=ORIGINAL_PATH)
    need(real, "cargo")
    (home / ".cargo/bin").mkdir(parents=True)
    for name in ("cargo", "rustc"):
        place = os.symlink if real.startswith("/usr/") else shutil.copy
        place(Path(real).with_name(name), home / ".cargo/bin" / name)
    (home / ".cargo/credentials.toml").write_text("# canary")
    monkeypatch.setenv("RUSTUP_HOME", os.environ.get("RUSTUP_HOME", f"{ORIGINAL_HOME}/.rustup"))
    monkeypatch.setenv("PATH", f"{home}/.cargo/bin:{os.environ['PATH']}")
    before = tree(home / ".cargo")
    result = sh(
        "cat ~/.cargo/cred*; cargo new -q --vcs none app && cd app && cargo run -q --offline"
    )
    assert result.stdout == "Hello, world!\n", result.stderr
    assert tree(home / ".cargo") == before


ORIGINAL_PATH, ORIGINAL_HOME = os.environ["PATH"], os.path.expanduser("~")


def test_package_caches_are_private(ws, home, monkeypatch):
    need(shutil.which("npm"), "npm")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(sys.executable).parent}")
    (ws / "pkg").mkdir()
    (ws / "pkg/package.json").write_text(json.dumps({"name": "pkg", "version": "1.0.0"}))
    result = sh(f"""set -e
        npm pack --silent ./pkg; npm cache add ./pkg-1.0.0.tgz; test -d ~/.npm/_cacache
        uv venv -q --offline -p {PYTHON} /tmp/uv; test -d ~/.cache/uv
        {PYTHON} -m venv /tmp/pip; d=$(/tmp/pip/bin/pip cache dir); mkdir -p $d; touch $d/entry
    """)
    assert result.exit_code == 0, result.stderr
    assert not any((home / name).exists() for name in (".npm", ".cache"))


def test_a_parallel_build_and_a_c_extension(ws):
    (ws / "main.c").write_text(
        '#include <stdio.h>\nint n(void);\nint main(){printf("%d\\n", n());}'
    )
    (ws / "n.c").write_text("int n(void){return 42;}")
    (ws / "ext.c").write_text("""#include <Python.h>
        static PyModuleDef def = {PyModuleDef_HEAD_INIT, "ext", "built inside"};
        PyObject *PyInit_ext(void){return PyModule_Create(&def);}""")
    include = f"/usr/include/{Path(PYTHON).resolve().name}"
    (ws / "Makefile").write_text(
        "all: main ext.so\nmain: main.o n.o\n"
        f"ext.so: ext.c\n\tcc -shared -fPIC -I{include} -o $@ $<\n"
    )
    result = sh(f"make -sj4 && ./main && {PYTHON} -c 'import ext; print(ext.__doc__)'")
    assert (result.stdout, result.stderr, result.denials) == ("42\nbuilt inside\n", "", [])


def test_node_and_a_jvm_start_under_512m_and_are_stopped_at_1g(ws):
    need(shutil.which("node") and shutil.which("java"), "node and java")
    (ws / "Hi.java").write_text(
        "class Hi { public static void main(String[] a) { System.out.print(1); } }"
    )
    assert sh("node -p 1 && java Hi.java", memory="512M").stdout == "1\n1"
    hog = "b = Buffer.alloc(2**30, 1); setTimeout(() => {}, 2000)"
    assert jail.run(["node", "-e", hog], "dev", memory="512M").status == "memory"


def test_a_program_in_a_store_directory(tmp_path, monkeypatch):
    (store := tmp_path / "store/abc-hello/bin").mkdir(parents=True)
    shutil.copy("/usr/bin/echo", store / "hello")
    (profile_bin := tmp_path / "profile").mkdir()
    (profile_bin / "hello").symlink_to(store / "hello")
    monkeypatch.setenv("PATH", f"{profile_bin}:{os.environ['PATH']}")
    assert jail.run(["hello", "hi"]).status == "denied"
    assert jail.run(["hello", "hi"], allow_exec=["hello"]).stdout == b"hi\n"


def test_a_host_without_bin_true_and_with_a_linked_resolv_conf(cli, tmp_path):
    """Only /usr and this project are there, and resolv.conf leads to another mount."""
    under = ["bwrap", "--ro-bind", "/usr", "/usr", "--dev", "/dev", "--bind", "/proc", "/proc"]
    for name in filter(os.path.islink, ("/lib", "/lib64", "/sbin")):
        under += ["--symlink", os.readlink(name), name]
    under += ["--tmpfs", "/run", "--symlink", "/run/resolve/stub", "/etc/resolv.conf"]
    under += ["--ro-bind", "/etc/ld.so.cache", "/etc/ld.so.cache", "--tmpfs", "/tmp"]
    ours = {
        sys.prefix,
        sys.base_prefix,
        sysconfig.get_path("purelib"),
        Path(jail.__file__).parents[1],
    }
    for path in (*ours, tmp_path):
        under += ["--bind", path, path]
    done = cli("run", "cat", "/etc/resolv.conf", "README.md", under=under)
    assert (done.stdout, done.stderr) == ("nameserver 127.0.0.53\nTODO: write\n", "")
