"""Real coding agents and other programs, installed from npm once for each version and user."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

from support import need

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
