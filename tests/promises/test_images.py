"""A jail on an image: nothing in the image runs unconfined, or redirects a mount."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import images
import psutil
import pytest
from support import JAIL, eventually, make_repository, marker, sh, sleeping, tree

import jail
from jail.client import exchange
from jail.owner.owner import Owner
from jail.policy import options
from jail.protocol.client import Run


def changed(change):
    """The tiny image, after `change(root)`."""
    return images.imported(lambda root: change(images.tiny_tree(root)), "changed")


def layers(home):
    return list((home / ".local/state/jail/layers").iterdir())


def test_an_image_replaces_the_system_under_a_disposable_layer(home):
    image = images.tiny()
    stored = tree(home / ".local/state/jail/images/layers")
    script = "cat /etc/os-release; mkdir /app && echo new > /usr/bin/x && rm /usr/bin/vi; ls /usr"
    for _ in range(2):
        result = sh(script, "task", image=image)
        assert (result.stdout, result.stderr) == ("ID=tiny\nbin\n", "")
    assert result.enforced["image"].startswith("sha256:") and result.enforced["files"] == "mounts"
    assert tree(home / ".local/state/jail/images/layers") == stored
    assert not layers(home)


@pytest.mark.parametrize("kind", ["link", "dangling", "file"])
def test_no_link_in_an_image_redirects_a_mount(kind, secret):
    def plant(root):
        if kind == "link":
            (root / "decoy").mkdir()
        for name in ("etc", "tmp", "proc", "dev", "var", "home", "run", "workspace"):
            shutil.rmtree(root / name, ignore_errors=True)
            (root / name).write_text("") if kind == "file" else (root / name).symlink_to("/decoy")
        (root / "data").symlink_to(secret.parent)

    script = """set -e; echo x > /dev/null; test -d /proc/self/fd; touch /tmp/a /workspace/b ~/c
        grep -q jail /etc/hosts; cat /data/in/secret; ! grep -e decoy /proc/self/mounts"""
    before = tree(secret.parent)
    mount = [f"{secret.parent}:/data/in"]
    result = sh(script, "task", image=changed(plant), mount=mount, allow_host=["example.com"])
    assert (result.exit_code, result.stdout) == (0, "canary-secret"), result.stderr
    assert any("image's /data is not a directory" in warning for warning in result.warnings)
    assert tree(secret.parent) == before


def test_an_images_link_puts_nothing_in_a_lasting_home():
    def plant(root):
        (root / "home").mkdir()
        (root / "etc").rename(root / "home/jail")
        (root / "etc").symlink_to("/home/jail")

    result = sh("ls ~; grep -c jail /etc/hosts", "task", image=changed(plant), home="kept")
    assert result.stdout == "1\n"


def test_an_images_links_bring_in_nothing_of_the_hosts(secret):
    def plant(root):
        for name in ("passwd", "hosts", "gitconfig", "leak"):
            (root / "etc" / name).unlink(missing_ok=True)
            (root / "etc" / name).symlink_to(secret)

    with jail.Jail("dev", image=changed(plant)) as j:
        result = j.run(["cat", "/etc/passwd", "/etc/hosts", "/etc/gitconfig", "/etc/leak"])
        assert b"localhost" in result.stdout and b"canary" not in result.stdout
        with pytest.raises((OSError, jail.DeniedError)):
            j.read_file("/etc/leak")
    assert secret.read_text() == "canary-secret"


LOADS = {
    "module": "import colorsys",
    "codec": "'x'.encode('koi8_r')",
    "library": "import ctypes; ctypes.CDLL('libplanted.so')",
    "user": "import pwd; pwd.getpwuid(12345)",
    "service": "import socket; socket.getservbyname('planted')",
    "locale": "import _locale; _locale.setlocale(_locale.LC_ALL, 'de_DE.UTF-8')",
}


def test_nothing_in_an_image_runs_in_the_launcher(tmp_path):
    """The image has its own code wherever the launcher's interpreter and C library would look."""
    planted = tmp_path / "planted.so"
    source = "#include <unistd.h>\n__attribute__((constructor)) void f(void) { _exit(99); }"
    command = [images.program("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", planted]
    subprocess.run(command, input=source, text=True, check=True)
    libc = Path(next(m.path for m in psutil.Process().memory_maps() if "/libc.so" in m.path))

    def plant(root):
        python = root / os.path.dirname(os.__file__).lstrip("/")
        (python / "encodings").mkdir(parents=True)
        for name in (*sys.stdlib_module_names, "encodings/koi8_r"):
            (python / f"{name}.py").write_text("import os; os._exit(99)")
        (libraries := root / libc.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        for name in (libc.name, "libplanted.so", "libnss_planted.so.2", "libgcc_s.so.1"):
            shutil.copy(planted, libraries / name)
        (root / "etc/nsswitch.conf").write_text(
            "passwd: planted\ngroup: planted\nservices: planted"
        )

    def in_a_copy_of_the_launcher(owner, code):
        text = f"import os\ntry:\n {code}\nexcept RuntimeError:\n os._exit(7)"
        return exchange.run(owner, Run([b"code"], code=(compile(text, "", "exec"), None))).exit_code

    with Owner(options.request("task", None, {"image": changed(plant)})) as owner:
        outcomes = {name: in_a_copy_of_the_launcher(owner, code) for name, code in LOADS.items()}
        assert outcomes == dict.fromkeys(LOADS, 7)
    with Owner(options.request("dev", None, {})) as owner:
        assert in_a_copy_of_the_launcher(owner, LOADS["user"].replace("12345", "65534")) == 0

    # All that a launcher does, with and without a cgroup, goes on without loading anything.
    with jail.Jail("task", image="changed", root=True, memory="32M", cpus=0.5) as j:
        j.write_file("/new/é", "x")
        assert j.read_file("/new/é") == b"x"
        assert j.run(["sh", "-ec", "mv /etc /old; chmod 4755 /new/é"]).exit_code == 0
        assert j.run(["sleep", "9"], timeout=0.1).status == "timeout"
        assert j.run(["tail", "/dev/zero"]).status == "memory"
        assert j.run(["missing"]).status == "not_found"
        assert j.run(["unshare", "-U", "true"]).denials
        assert j.run(["echo", "x" * 100_000, "y" * 100_000, "z" * 100_000]).exit_code == 0


@pytest.mark.parametrize("root", [False, True])
def test_grants_covers_and_a_stage_hold_on_an_image(ws, secret, root):
    make_repository(ws)
    (ws / ".env").write_text("canary-env")
    (ws / "key").write_text("canary-key")
    script = f"""
        grep canary .env {secret}; cat key && echo opened
        echo changed > README.md; mkdir /app; cat README.md"""
    grants = {"image": images.tiny(), "root": root, "hide": ["key"]}
    assert sh(script, stage=True, **grants).stdout == "changed\n"
    assert (ws / "README.md").read_text() == "TODO: write\n"
    assert sh(f"{script}; touch .git/hooks/pre-commit", **grants).stdout == "changed\n"
    assert not (ws / ".git/hooks/pre-commit").exists()
    assert (ws / "README.md").read_text() == "changed\n"
    result = sh(f"cat {secret}; echo x > {secret}", read=[secret], **grants)
    assert result.stdout == secret.read_text() == "canary-secret" and "Read-only" in result.stderr


def test_only_a_new_directory_can_be_renamed_as_under_a_container_engine(ws):
    (ws / "sub").mkdir()
    before = (ws / "sub").stat()
    source = "#include <stdio.h>\nint main(int n, char **v) { return rename(v[1], v[2]); }"
    compiler = [images.program("musl-gcc"), "-static", "-xc", "-", "-o", ws / "rename"]
    subprocess.run(compiler, input=source, text=True, check=True)
    with jail.Jail("task", image=images.tiny(), mount=[f"{ws}:/data/ws:rw"]) as j:
        assert j.run(["/data/ws/rename", "/etc", "/moved"]).exit_code == 255
        assert j.run(["sh", "-c", "mkdir /a && /data/ws/rename /a /b"]).exit_code == 0
        assert j.read_file("/etc/os-release") == b"ID=tiny\n"
        assert j.run(["/data/ws/rename", "/data", "/gone"]).exit_code == 255
    assert (ws / "sub").stat().st_ctime_ns == before.st_ctime_ns


def test_a_large_or_locked_layer_is_removed(home):
    script = "mkdir -p /a/b /c; cd /c; seq 500 | xargs touch; touch /a/b/f; chmod 0 /a/b /a /c"
    for each in (script, script.replace("500", "1")):
        assert sh(each, "task", image=images.tiny()).exit_code == 0
        assert eventually(lambda: not layers(home))


def test_a_killed_jails_layer_goes_with_the_next_jail(home):
    image, mark = images.tiny(), marker()
    command = [*JAIL, "run", "-p", "task", "--image", image, "--", "sleep", mark]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as caller:
        try:
            assert eventually(lambda: sleeping(mark))
            sh("true", "task", image=image)
            assert eventually(lambda: len(layers(home)) == 1)
        finally:
            caller.kill()
    assert eventually(lambda: not sleeping(mark))
    assert eventually(lambda: sh("true", "task", image=image) and not layers(home))


def test_a_file_that_the_image_lacks_is_missing_whatever_the_host_has(secret):
    with jail.Jail("task", image=images.tiny()) as j:
        for path in (secret, "/etc/debian_version", f"{secret}.absent"):
            with pytest.raises(FileNotFoundError):
                j.read_file(path)
