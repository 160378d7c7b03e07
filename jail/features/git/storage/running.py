"""Running git: on the host in the user's repository, and confined in a private one."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jail.errors import JailError
from jail.features.git.storage.settings import (
    LISTING,
    Listed,
    Settings,
    parse_listing,
    split_setting,
)
from jail.features.git.storage.setup import Setup
from jail.plan import system
from jail.text import printable

if TYPE_CHECKING:
    import subprocess  # It is slow to load, and most launches run no git.

_PATIENCE, _TIME_TO_FETCH = 30, 600
_IDENTITY = {"GIT_COMMITTER_NAME": "jail", "GIT_COMMITTER_EMAIL": "jail@localhost"}
_FIXED = {"LC_ALL": "C", "GIT_ALLOW_PROTOCOL": "fd", "GIT_NO_REPLACE_OBJECTS": "1", **_IDENTITY}
_NO_SETTINGS = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": "/dev/null"}
_RUNS_NOTHING = {
    "core.hookspath": "/dev/null",
    "core.fsmonitor": "false",
    "core.alternaterefscommand": ":",
    "log.showsignature": "false",
    "maintenance.auto": "false",
}
# Flaws that old, honest histories have. Any other keeps an object out of the user's repository.
_HARMLESS = """
badDate badDateOverflow badEmail badName badTimezone missingEmail missingNameBeforeEmail
missingSpaceBeforeDate missingSpaceBeforeEmail zeroPaddedDate zeroPaddedFilemode
"""


class GitError(JailError):
    pass


def parse_settings(setup: Setup, content: bytes) -> Settings:
    """Git reads it on stdin, outside any repository, and follows no include."""
    git = Git(setup, "/", _NO_SETTINGS | {"GIT_DIR": "/dev/null"})
    text = content.removeprefix(b"\xef\xbb\xbf")  # Git skips this mark only in a file.
    listed = git("config", "--file", "-", "--no-includes", "-z", "--list", input=text)
    return [split_setting(entry) for entry in os.fsdecode(listed).split("\0")[:-1]]


def configure(setup: Setup, file: str, key: str, values: Sequence[str]) -> None:
    """Give a key these values in one of the host's files of settings."""
    git = Git(setup, "/", _NO_SETTINGS | {"GIT_DIR": "/dev/null"})
    if not values:
        git.attempt("config", "--file", file, "--unset-all", "--", key)
    for number, value in enumerate(values):
        git("config", "--file", file, "--add" if number else "--replace-all", "--", key, value)


class Git:
    """The host's git, as the jail's user. It runs no hook, filter or monitor."""

    def __init__(self, setup: Setup, directory: str, env: dict[str, str] | None = None) -> None:
        self._setup, self._directory = setup, directory
        self.env = setup.env | _FIXED | (env or {})
        self._overrides = dict(_RUNS_NOTHING)

    def disarm(self, keys: Iterable[str]) -> None:
        """Switch off the filters and hooks among the repository's settings."""
        for name, _, part in (key.rpartition(".") for key in keys):
            if name.startswith("filter.") and part in ("clean", "smudge", "process"):
                self._overrides |= {f"{name}.{part}": "", f"{name}.required": "false"}
            elif name.startswith("hook."):
                self._overrides |= {f"{name}.enabled": "false", f"{name}.event": ""}

    def _popen(
        self, arguments: Sequence[str], env: dict[str, str], **more: Any
    ) -> subprocess.Popen[bytes]:
        assert self._setup.git is not None
        env = self.env | env
        if arguments[0] != "config":  # It would list them as the user's.
            env["GIT_CONFIG_COUNT"] = str(len(self._overrides))
            for number, (key, value) in enumerate(self._overrides.items()):
                env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        sandbox = self._sandbox()
        if (account := self._setup.account) and not sandbox:
            more |= {"user": account[0], "group": account[1], "extra_groups": account[2]}
        command = [*sandbox, self._setup.git, *arguments]
        return _start(command, cwd=self._directory, env=env, **more)

    def _sandbox(self) -> list[str]:
        """The words before git's own. Any end with `as_the_user`."""
        return []

    def __call__(
        self, *arguments: str, input: bytes = b"", env: dict[str, str] | None = None
    ) -> bytes:
        return _finish(self._popen(arguments, env or {}, **_PIPES), arguments[0], input, _PATIENCE)

    def text(self, *arguments: str, input: str = "") -> str:
        return os.fsdecode(self(*arguments, input=os.fsencode(input)))

    def attempt(self, *arguments: str, input: str = "") -> str | None:
        """None if it failed."""
        with contextlib.suppress(GitError):
            return self.text(*arguments, input=input)
        return None

    def settings(self) -> list[Listed]:
        return parse_listing(self.text(*LISTING))

    def ignored(self, names: Iterable[str]) -> set[str]:
        """Those that a rule matches, tracked or not. Git refuses one that has a link above it."""
        process = self._popen(["check-ignore", "--no-index", "--stdin", "-z"], {}, **_PIPES)
        asked = os.fsencode("".join(f"./{name}\0" for name in names))
        answer = _finish(process, "check-ignore", asked, _PATIENCE, if_none=1)
        return {name.removeprefix("./") for name in os.fsdecode(answer).split("\0")[:-1]}

    def missing(self, objects: Iterable[str]) -> list[str]:
        names = "".join(f"{name}\n" for name in objects)
        listed = self.text("cat-file", "--batch-check", input=names) if names else ""
        return [line.split()[0] for line in listed.splitlines() if line.endswith(" missing")]

    def fetch(
        self, source: ConfinedGit, objects: Iterable[str], *, may_deepen: bool = True
    ) -> None:
        """Bring these objects and all that they lead to, checked as a stranger's are."""
        import socket

        self._overrides["fetch.fsckobjects"] = "true"
        self._overrides |= {f"fetch.fsck.{flaw}": "ignore" for flaw in _HARMLESS.split()}
        options = "-q --stdin --no-tags --no-write-fetch-head --no-recurse-submodules"
        options += " --update-shallow" if may_deepen else ""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            server = source.serve(theirs.fileno())
            arguments = ["fetch", *options.split(), "--no-auto-gc", f"fd::{ours.fileno()}"]
            client = self._popen(arguments, {}, pass_fds=[ours.fileno()], **_PIPES)
        try:
            _finish(client, "fetch", "\n".join(objects).encode() + b"\n", _TIME_TO_FETCH)
        finally:
            server.kill()
            server.wait()


class ConfinedGit(Git):
    """Git in a sandbox that has one private root, and the objects which that borrows.

    It takes its settings from `trusted`, a file of ours, and never from the repository.
    """

    def __init__(
        self,
        setup: Setup,
        root: str,
        common: str,
        git_dir: str,
        trusted: str | None,
        borrowed: dict[str, str],
    ) -> None:
        """`common` and `git_dir` start at `root`. `borrowed` has the host's path for each."""
        paths = {
            "GIT_DIR": f"/git/{git_dir}",
            "GIT_COMMON_DIR": "/trusted",
            "GIT_WORK_TREE": "/tmp",
        }
        super().__init__(setup._replace(env={}), "/", _NO_SETTINGS | paths)
        self.git_dir = paths["GIT_DIR"]
        assert setup.git is not None
        prefix = os.path.dirname(os.path.dirname(setup.git))
        shown = [*system.DIRECTORIES, "/etc/ld.so.cache", setup.git]
        shown += (f"{prefix}/{name}" for name in ("bin", "lib", "libexec"))
        words = [setup.bwrap, *(f"--unshare-{name}" for name in ("pid", "net", "ipc"))]
        words += ["--die-with-parent", "--dev", "/dev", "--proc", "/proc", "--dir", "/tmp"]
        for path in dict.fromkeys(p for p in shown if not p.startswith("/usr/")):
            words += ["--ro-bind-try", path, path]
        for path, source in borrowed.items():  # With --dir, the way there is open to --user.
            words += ["--dir", os.path.dirname(path), "--ro-bind-try", source, path]
        words += ["--dir", "/trusted/refs"]
        words += ["--ro-bind", trusted, "/trusted/config"] if trusted else []
        for name in ("objects", "shallow"):
            words += ["--symlink", f"/git/{common}/{name}", f"/trusted/{name}"]
        words += ["--bind", root, "/git", "--chdir", "/tmp"]
        self._words = [*words, *as_the_user(setup), setup.git]

    def _popen(
        self, arguments: Sequence[str], env: dict[str, str], **more: Any
    ) -> subprocess.Popen[bytes]:
        command = [*self._words, *arguments]
        return _start(command, env=self.env | env, **more)

    def serve(self, connection: int) -> subprocess.Popen[bytes]:
        import subprocess

        streams = {"stdin": connection, "stdout": connection, "stderr": subprocess.DEVNULL}
        return self._popen(
            ["upload-pack", "--strict", self.git_dir], {"GIT_PROTOCOL": "version=2"}, **streams
        )


def as_the_user(setup: Setup) -> list[str]:
    """The end of bubblewrap's arguments. Root makes the mounts for --user, who may lack access."""
    if not (account := setup.account):
        return ["--unshare-user", "--cap-drop", "ALL", "--"]
    groups = ",".join(map(str, account[2] or account[1:2]))
    ids = [f"--reuid={account[0]}", f"--regid={account[1]}", f"--groups={groups}"]
    return ["--", "/usr/bin/setpriv", *ids, "--"]


_PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), -1)  # subprocess.PIPE


def _start(command: list[str], **more: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that a Ctrl-C or a kill of jail leaves none of its locks."""
    import subprocess

    return subprocess.Popen(command, start_new_session=True, **more)


def _finish(
    process: subprocess.Popen[bytes], name: str, data: bytes, seconds: float, if_none: int = 0
) -> bytes:
    """`if_none` is the status with which the command says that it found nothing."""
    import subprocess

    with process:
        try:
            output, complaint = process.communicate(data, seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # On this one git removes its locks.
            raise GitError(f"git {name} did not finish in {seconds:.0f} s") from None
    if process.returncode not in (0, if_none):
        lines = os.fsdecode(complaint).strip().splitlines() or ["it failed"]
        raise GitError(printable(f"git {name}: {lines[0][:300]}"))
    return output
