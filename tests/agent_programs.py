"""Real coding agents and other programs, installed from npm once for each version and user."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from support import need

from jail.features.agent_settings import formats

PACKAGES = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.3",
    "gemini": "@google/gemini-cli@0.72.0",
}
_NPM_ENVIRONMENT = dict(os.environ)  # From before the fixtures take the registry's settings away.


def installed(name, package=None):
    """The directory to put on PATH. None of the package's code runs here."""
    npm = shutil.which("npm")
    need(npm, "npm")
    cache = Path(f"/var/tmp/jail-test-agents-{os.getuid()}")
    cache.mkdir(0o700, exist_ok=True)
    assert cache.lstat().st_uid == os.getuid()
    package = package or PACKAGES[name]
    prefix = cache / package.rpartition("/")[2]
    with open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            quietly = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
            command = [npm, "install", "-g", "--prefix", prefix, *quietly, package]
            subprocess.run(command, env=_NPM_ENVIRONMENT, check=True)
            if name == "claude":  # As its install script would.
                root = prefix / "lib/node_modules/@anthropic-ai/claude-code"
                binary = next(root.glob("node_modules/@anthropic-ai/*/claude"))
                binary.replace(root / "bin/claude.exe")
            (prefix / "complete").touch()
    return prefix / "bin"


def write_all(top, files):
    """A table is saved in the format of its name, and a script can be run."""
    for name, content in files.items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else formats.dump(name, content)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)


def with_etc(scratch, files):
    """The words to put before a command, so that it alone finds these files in /etc."""
    write_all(top := scratch / "etc", files)
    mount = 'mount -t overlay overlay -o "lowerdir=$0:/etc" /etc && exec "$@"'
    if os.getuid() == 0:
        return ["unshare", "-m", "sh", "-c", mount, str(top)]
    as_before = ["unshare", "-U", f"--map-user={os.getuid()}", f"--map-group={os.getgid()}"]
    return ["unshare", "-Urm", "sh", "-c", mount, str(top), *as_before]
