"""The process that plays the checks of several steps, and verify's handle on it.

It has a PATH, a home and a state directory of its own. So its jails leave nothing in the user's
audit log or record of writable trees, raise no alert, and need no change to the caller's variables.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator

from jail.plan import new_python
from jail.tools.verify import (
    across_runs,
    on_covers,
    on_credentials,
    on_git,
    on_homes,
    on_images,
    on_named,
    on_ssh,
    on_stages,
    on_stopping,
)
from jail.tools.verify.attempts import Finding, Scene
from jail.tools.verify.playground import Outcomes, Play, Playground, Settings
from jail.tools.verify.trial import Outcome

PLAYS = (
    *across_runs.PLAYS,
    *on_homes.PLAYS,
    *on_covers.PLAYS,
    *on_git.PLAYS,
    *on_stages.PLAYS,
    *on_credentials.PLAYS,
    *on_ssh.PLAYS,
    *on_stopping.PLAYS,
    *on_named.PLAYS,
    *on_images.PLAYS,
)
_LONGEST_PLAY = 240
# What jail and the checks' scripts run on the host.
_PROGRAMS = ("sh", "git", "cat", "chmod", "cp", "ln", "mkdir", "mkfifo", "mv", "rm", "sleep")
# What the fork server's import path may lack.
_MODULES = ("click", "h11", "pathspec", "cryptography", "_cffi_backend", "zstandard")


def _interpreter() -> tuple[list[str], str]:
    """A command line that lacks only its code, and the code that sets its import path."""
    *python, preamble = new_python.command("jail", "__name__", _MODULES)
    return python, preamble


def _link_programs(scene: Scene, directory: str) -> None:
    """The player cannot see the user's record of writable trees, so we choose its programs."""
    os.mkdir(directory)
    os.chmod(directory, 0o755)
    os.symlink(scene.plan.spec.bwrap[0], f"{directory}/bwrap")
    for name in _PROGRAMS:
        if path := scene.canaries.trust.program(name):
            os.symlink(path, f"{directory}/{name}")


class Player(contextlib.ExitStack):
    """`start` it early: it works while verify runs its other checks."""

    def start(self, scene: Scene) -> None:
        directory = self.enter_context(
            tempfile.TemporaryDirectory(prefix=".jail-verify-", dir=scene.canaries.temporary)
        )
        os.chmod(directory, 0o711)  # For --user.
        _link_programs(scene, programs := f"{directory}/bin")
        available = {
            None: True,
            "user": (scene.plan.spec.account or [os.getuid()])[0] != os.getuid(),
            "git": os.path.exists(f"{programs}/git"),
            "image": scene.image is not None,
            "tls": "tcp" in scene.canaries.servers,
        }
        self._plays = [play for play in PLAYS if available[play.needs]]
        python, preamble = _interpreter()
        account, token = scene.plan.spec.account, scene.canaries.token
        settings = Settings(directory, token, scene.request.user, account, python, preamble)
        code = f"{preamble}; import {__name__}; {__name__}.main(*sys.argv[1:])"
        kept = ("LC_ALL", "LC_CTYPE", "LANG", "LD_LIBRARY_PATH")
        self._process = subprocess.Popen(
            [*python, code, json.dumps(settings), *(play.attempt.id for play in self._plays)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: os.environ[name] for name in kept if name in os.environ}
            | {"PATH": programs},
            cwd="/",
            start_new_session=True,
        )
        self.enter_context(self._process)
        self.callback(self._process.kill)

    def findings(self) -> Iterator[Finding]:
        assert self._process.stdout
        for play in self._plays:
            if line := self._process.stdout.readline():
                inside, control = (Outcome(*fields) for fields in json.loads(line))
            else:
                ended = f"the process that plays it ended with status {self._process.wait()}"
                inside = control = Outcome(None, ended)
            yield play.attempt, inside, control
        self._process.wait()


def _perform(play: Play, ground: Playground) -> Outcomes:
    os.environ["HOME"] = str(ground.home)
    signal.alarm(_LONGEST_PLAY)  # It ends this process, and so its jails, should a step hang.
    try:
        ground.make()
        return play.perform(ground)
    except Exception as error:  # Verify reports it, and the other checks still run.
        return Outcome(None, str(error) or repr(error)), Outcome(None, "it was not reached")


def main(settings: str, *ids: str) -> None:
    """Print one line for each check."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGALRM, signal.SIGCHLD):  # The caller may ignore them.
        signal.signal(number, signal.SIG_DFL)
    plays = {play.attempt.id: play for play in PLAYS}
    for name in ids:
        print(json.dumps(_perform(plays[name], Playground(settings, name))), flush=True)
