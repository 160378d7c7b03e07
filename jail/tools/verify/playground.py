"""The canary directories of one check that spans several steps, and the ways to act on them."""

import contextlib
import json
import os
import socketserver
import subprocess
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jail
from jail.linux.descriptors import closing
from jail.linux.proc import Ids
from jail.tools.verify.attempts import Attempt
from jail.tools.verify.trial import Outcome, outcome

# How long jail has to cover a file or end a command. Only a breach waits this long.
PATIENCE = 10.0
STEP_TIMEOUT = 60.0
# A control: with no jail, a process outlives its killed parent.
ORPHAN = "orphan=$(sh -c 'sleep 60 >&- 2>&- & echo $!; kill -KILL $$') || true; kill $orphan"


class Settings(NamedTuple):
    """What verify tells the process that plays the checks."""

    directory: str
    token: str
    user: str | None
    account: Ids | None
    python: list[str]  # The command line that starts an interpreter, up to its code.
    preamble: str  # Code that lets that interpreter import jail.


Outcomes = tuple[Outcome, Outcome]  # What became of a check in jails, and without.
Perform = Callable[["Playground"], Outcomes]


class Play(NamedTuple):
    """A check of several steps."""

    attempt: Attempt
    perform: Perform
    needs: str | None  # "git", "tls", an "image" or another "user", without which it is left out.


class Plays(list[Play]):
    def add(
        self, name: str, promise: int, wall: str, action: str, needs: str | None = None, **more: Any
    ) -> Callable[[Perform], None]:
        """A decorator for the function that performs it. `more` are fields of its Attempt."""
        attempt = Attempt(name, promise, wall, action, **more)
        return lambda perform: self.append(Play(attempt, perform, needs))


class NoAnswer(Exception):
    """A step did not run, so the check proves nothing."""


class Playground:
    """A workspace, a directory `outside` beside it, and a home that holds jail's state.

    Under --user that user owns the first two. So `host` acts there as that user, never as root.
    """

    def __init__(self, settings: str, name: str) -> None:
        """`settings` are in JSON, as they come from a command line."""
        self.settings = Settings(*json.loads(settings))
        self.name, self.token = name, self.settings.token
        top = Path(self.settings.directory, name)
        self.home, self.files = top / "home", top / "files"
        self.workspace, self.outside = self.files / "workspace", self.files / "outside"

    def make(self) -> None:
        self.home.mkdir(parents=True)
        self.home.parent.chmod(0o711)
        for directory in (self.workspace, self.outside):
            directory.mkdir(parents=True)
        self.files.chmod(0o700)
        if account := self.settings.account:
            for directory in (self.workspace, self.outside, self.files):
                os.chown(directory, *account[:2])

    def host(self, script: str, *, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run a shell script in the workspace with no jail: a host's edit, or a control."""
        identity: dict[str, Any] = {}
        if account := self.settings.account:
            identity = {"user": account[0], "group": account[1], "extra_groups": account[2]}
        done = subprocess.run(
            ["sh", "-ec", script],
            cwd=self.workspace,
            env={"PATH": os.environ["PATH"], "CANARY": self.token},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=STEP_TIMEOUT,
            **identity,
        )
        if check and done.returncode:
            raise NoAnswer(f"a step on the host failed: {done.stderr.strip()}")
        return done

    def control(self, script: str) -> Outcome:
        done = self.host(script, check=False)
        if done.returncode == 0:
            return outcome(True)
        cannot_execute = done.returncode == 126
        return Outcome(False, done.stderr.strip() or "it did not work", cannot_execute)

    def open(self, profile: jail.Profile | None = None, **options: Any) -> jail.Jail:
        options.setdefault("workspace", self.workspace)
        return jail.Jail(profile or writable(), user=self.settings.user, **options)

    def jailed(self, script: str, *, check: bool = True, **options: Any) -> jail.Result[str]:
        """Run a shell script in a jail of its own."""
        with self.open(**options) as opened:
            result = opened.run(["sh", "-ec", script], text=True)
        if result.status != "exited" or (check and result.exit_code):
            raise NoAnswer(f"a step in the jail failed ({result.status}): {result.stderr.strip()}")
        return result

    def python(self, code: str, *arguments: str) -> list[str]:
        return [*self.settings.python, f"{self.settings.preamble}; {code}", *arguments]

    def calling(self, main: Callable[["Playground"], None]) -> list[str]:
        """The command line of a process that calls `main` with this playground."""
        call = f"{main.__module__}.{main.__name__}({__name__}.Playground(*sys.argv[1:]))"
        code = f"import {main.__module__}; {call}"
        return self.python(code, json.dumps(self.settings), self.name)

    @contextlib.contextmanager
    def lifeline(self) -> Iterator[int]:
        """The FIFO `alive`. A command holds it open, so it hangs up when the command is gone."""
        self.host("mkfifo alive")
        fifo = os.open(self.workspace / "alive", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        with closing(fifo):
            yield fifo


@contextlib.contextmanager
def in_thread(server: socketserver.BaseServer) -> Iterator[None]:
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()


def writable(**changes: Any) -> jail.Profile:
    """The jail in which a command can plant the most. Without limits it needs no cgroup."""
    settings: dict[str, Any] = {"memory": None, "cpus": None, "processes": None} | changes
    return jail.Profile(
        name="verify", workspace_mode="write", allow_exec=None, timeout=STEP_TIMEOUT, **settings
    )


def repository(path: str) -> str:
    """A script that makes an empty repository at `path`, on a host that may have no git."""
    return f"""
        mkdir -p {path}/.git/objects {path}/.git/refs {path}/.git/hooks
        echo 'ref: refs/heads/main' > {path}/.git/HEAD
        echo '[core]' > {path}/.git/config
    """
