"""Makes a sample of each format that the installed release stores. With that release's Python:

    python -P tests/samples/make_samples.py tests/samples/VERSION [SAMPLE...]

It needs git and a static /bin/busybox. Each archive is a part of /tmp/sample as the release left
it, and tests/project/test_stored_formats.py opens it. Never remake an earlier release's samples.
"""

import gzip
import hashlib
import io
import json
import os
import platform
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import jail

TOP = Path("/tmp/sample")
STATE = "home/.local/state/jail"
ENVIRONMENT = {
    "HOME": f"{TOP}/home",
    "PATH": "/usr/bin:/bin",
    "GIT_CONFIG_NOSYSTEM": "1",
}
GIT = 'git() { command git -c user.name=Sample -c user.email=sample@example.com "$@"; }\n'
REPOSITORY = "git init -q -b main --template=; git add -A; git commit -qm first\n"
FILES = """
mkdir kept gone replaced
for name in edited deleted moved tool kind conflict kept/same gone/file replaced/old; do
    echo "old $name" > $name
done
"""
CHANGES = """
echo new > added; echo new >> edited; rm deleted; mv moved kept/arrived; ln -s edited link
chmod 755 tool; rm -r gone replaced kind; mkdir replaced kind; echo new > replaced/new
echo shut > shut; chmod 0 shut; echo staged > conflict; echo true > .envrc
"""
# It dies when every file has been exchanged, just before the apply would count as done.
KILLED_APPLY = """
import os, sys, jail
def hook(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("applied.json"):
        os._exit(9)
sys.addaudithook(hook)
jail.stages()[0].apply()
"""
KILLED_JAIL = """
import glob, os, time, jail
opened = jail.Jail("dev", stage=True).__enter__()
opened.run(["sh", "-c", "for f in */deep/edited; do echo new >> $f; done"], check=True)
while not glob.glob(os.path.expanduser("~/.local/state/jail/stages/*/directories.json")):
    time.sleep(0.05)
os._exit(9)
"""
CONNECT = """
import os, socket, sys, urllib.parse
proxy = urllib.parse.urlsplit(os.environ["https_proxy"])
for target in sys.argv[1:]:
    with socket.create_connection((proxy.hostname, proxy.port)) as link:
        link.sendall(f"CONNECT {target} HTTP/1.1\\r\\nHost: {target}\\r\\n\\r\\n".encode())
        link.recv(4096)
"""


def on_host(script):
    time.sleep(0.02)  # File times move in ticks.
    subprocess.run(["sh", "-ec", GIT + script], check=True)
    time.sleep(0.02)


def in_jail(script, **options):
    labels = {"agent_id": "sample", "task_id": "7"}
    return jail.run(["sh", "-ec", GIT + script], "dev", check=True, **labels, **options)


def stage():
    on_host(FILES)
    with jail.Jail("dev", stage=True, agent_id="sample", task_id="7") as opened:
        opened.run(["sh", "-ec", CHANGES], check=True)
    on_host("echo host > conflict")
    return "ws", f"{STATE}/stages"


def resumed_stage():
    on_host(FILES)
    in_jail("echo one >> edited; echo staged > conflict; echo staged > clash", stage=True)
    on_host("echo host > conflict; echo host > clash")
    in_jail("echo two > added", resume="last")
    return "ws", f"{STATE}/stages"


def stage_with_a_commit():
    on_host(REPOSITORY)
    in_jail("echo new > added; git add added; git commit -qm second", stage=True)
    return "ws", f"{STATE}/stages"


def half_applied_stage():
    on_host(FILES)
    in_jail("echo new > added; echo new >> edited; rm deleted", stage=True)
    assert subprocess.run([sys.executable, "-Pc", KILLED_APPLY]).returncode == 9
    return "ws", f"{STATE}/stages"


def stage_of_a_killed_jail():
    """With more directories than are noted at the launch."""
    on_host("for n in $(seq 30); do mkdir -p d$n/deep; echo old > d$n/deep/edited; done")
    assert subprocess.run([sys.executable, "-Pc", KILLED_JAIL], timeout=60).returncode == 9
    time.sleep(1)  # For the jail to follow its owner.
    return "ws", f"{STATE}/stages"


def oci_layout(path, *trees):
    def blob(kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        (path / "blobs/sha256" / digest).write_bytes(data)
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(data)}

    (path / "blobs/sha256").mkdir(parents=True)
    tar = ["tar", "--owner=0", "--group=0", "-cC"]
    layers = [blob("layer.v1.tar", subprocess.check_output([*tar, tree, "."])) for tree in trees]
    start = {"User": "7:8", "Entrypoint": ["/app/tool"], "Cmd": ["an argument"]}
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Env": ["WORD=sample"], "WorkingDir": "/app", **start},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
    }
    manifest = {"schemaVersion": 2, "config": blob("config.v1+json", config), "layers": layers}
    index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest)]}
    (path / "index.json").write_text(json.dumps(index))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return path


def images():
    on_host(f"mkdir -p ../root/app; cd ../root/app\n{FILES}ln -s edited link; chmod 755 tool")
    on_host("mkdir -p ../top/app; touch ../root/app/early ../top/app/.wh.early")
    jail.import_image(oci_layout(TOP / "layout", TOP / "root", TOP / "top"), "example.com/base:1")
    script = """
        echo new > added; echo new >> edited; /busybox chmod 600 tool
        /busybox rm -r deleted gone replaced; /busybox mkdir replaced; echo new > replaced/new
    """
    with jail.Jail("task", image="example.com/base:1", mount=["/bin/busybox:/busybox"]) as opened:
        opened.run(["/busybox", "sh", "-ec", script], check=True)
        opened.snapshot("snapshot")
    return (f"{STATE}/images",)


def homes():
    on_host("mkdir ~/granted")
    script = "cd; mkdir -p .config/tool; echo {} > .config/tool/login; chmod 600 .config/tool/login"
    script += "; ln -s .config/tool/login link"
    in_jail(script.format("named"), home="work", read=[TOP / "home/granted"])
    in_jail(script.format("project"), home="project")
    return (f"{STATE}/homes",)


def answers():
    with socket.create_server(("127.0.0.1", 48080)):
        command = ["python3", "-c", CONNECT, "localhost:48080", "127.0.0.1:48080"]
        jail.run(command, "dev", ask=lambda host, port: "always", check=True)
    return (f"{STATE}/grants",)


def untrusted():
    (profiles := TOP / "home/.config/jail/profiles").mkdir(parents=True)
    (profiles / "mine.toml").symlink_to("../../../../ws/mine.toml")
    in_jail("""printf 'version = 1\\nextends = "dev"\\n' > mine.toml""")
    subprocess.run([sys.executable, "-Pm", "jail", "untrusted", "clear", "mine.toml"], check=True)
    return "ws", "home/.config", f"{STATE}/untrusted-v1"


def git_notes():
    on_host(REPOSITORY + "git remote add origin https://example.com/a; git worktree add -q ../tree")
    in_jail("git remote add fork https://example.com/b; git init -q --template= deep/er/nested")
    in_jail("git status", workspace=TOP / "tree")
    return "ws", "tree", f"{STATE}/git-v1"


def audit():
    in_jail("echo new > added", stage=True)
    jail.stages()[0].apply()
    return (f"{STATE}/audit",)


def pack(parts):
    """Each member also tells its inode and times, which stored files refer to."""

    def describe(member):
        found = os.lstat(member.name)
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        member.mtime = int(member.mtime)
        member.pax_headers = {"JAIL.inode": str(found.st_ino), "JAIL.mtime": str(found.st_mtime_ns)}
        if member.isdir() or member.isfile():
            for name in os.listxattr(member.name):
                value = os.fsdecode(os.getxattr(member.name, name))
                member.pax_headers[f"SCHILY.xattr.{name}"] = value
        return member

    os.chdir(TOP)
    birth = subprocess.check_output(["stat", "--printf", "%i-%.9W", "ws"])
    Path("birth-of-ws").write_bytes(birth)
    # overlayfs makes these with mode 0.
    subprocess.run(f"chmod -fR u+rwX {STATE}/stages/*/work", shell=True)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for part in ("birth-of-ws", *parts):
            archive.add(part, filter=describe)
    return gzip.compress(packed.getvalue(), mtime=0)


SAMPLES = {
    "stage-v2": stage,
    "stage-v2-resumed": resumed_stage,
    "stage-v2-commit": stage_with_a_commit,
    "stage-v2-half-applied": half_applied_stage,
    "stage-v2-killed": stage_of_a_killed_jail,
    "images-v2": images,
    "homes-v1": homes,
    "grants-v1": answers,
    "untrusted-v1": untrusted,
    "git-v1": git_notes,
    "audit-v1": audit,
}

if __name__ == "__main__":
    (destination := Path(sys.argv[1]).absolute()).mkdir(exist_ok=True)
    os.environ.clear()
    os.environ.update(ENVIRONMENT)
    os.umask(0o022)
    for name in sys.argv[2:] or SAMPLES:
        TOP.mkdir()
        try:
            (TOP / "home").mkdir()
            (TOP / "ws").mkdir()
            os.chdir(TOP / "ws")
            Path("README.md").write_text("TODO: write\n")
            with open(destination / f"{name}.tar.gz", "xb") as file:
                file.write(pack(SAMPLES[name]()))
        finally:
            os.chdir("/")
            shutil.rmtree(TOP)
