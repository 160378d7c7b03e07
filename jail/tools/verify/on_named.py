"""Checks of a named jail: who can use it, what a client can add, and its owner's death."""

import contextlib
import json
import os
import select
import subprocess
from collections.abc import Iterator

import jail
from jail.client.driver import drive
from jail.features.named.client.remote import RemoteLink
from jail.features.named.owner import serving
from jail.features.named.storage import names
from jail.owner.owner import Owner
from jail.policy import calls, options
from jail.tools.verify import playground, trial
from jail.tools.verify.playground import STEP_TIMEOUT, NoAnswer, Play, Playground, Settings
from jail.tools.verify.trial import Control, Outcome, Probe

_NAME = "canary"


def _request(ground: Playground) -> options.Request:
    return options.request(playground.writable(), ground.workspace, {"user": ground.settings.user})


def be_owner(settings: str, play: str) -> None:
    """The main function of the canary jail's owner. If verify is killed, it ends once idle."""
    asked = _request(Playground(Settings(*json.loads(settings)), play))
    asked = asked._replace(hooks=asked.hooks._replace(name=_NAME))
    serving.serve(asked, STEP_TIMEOUT, lambda _: print(flush=True))


@contextlib.contextmanager
def _started(ground: Playground) -> Iterator[subprocess.Popen[bytes]]:
    code = f"import {__name__}; {__name__}.be_owner(*sys.argv[1:])"
    command = ground.python(code, json.dumps(ground.settings), ground.name)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        try:
            assert owner.stdout
            if not owner.stdout.readline():
                raise NoAnswer("the named jail did not start")
            yield owner
        finally:
            owner.terminate()


def _expose_socket(ground: Playground) -> Probe:
    """Take the outer walls away: the socket gets a name in the workspace, open to every user."""
    exposed = ground.workspace / "socket"
    os.link(f"{names.directory()}/{_NAME}.sock", exposed)
    exposed.chmod(0o666)
    return "join_named", str(exposed), names.HELLO, names.WELCOME


def _unconfined(ground: Playground, probe: Probe, *, as_other_user: bool = False) -> Outcome:
    account = ground.settings.account if as_other_user else None
    with contextlib.closing(Control(account, ground.token)) as control:
        return control.run(probe)[0]


def _from_a_jail(ground: Playground) -> tuple[Outcome, Outcome]:
    with _started(ground):
        probe = _expose_socket(ground)
        with Owner(_request(ground)) as other:
            return trial.in_jail(other, probe)[0], _unconfined(ground, probe)


def _as_another_user(ground: Playground) -> tuple[Outcome, Outcome]:
    with _started(ground):
        probe = _expose_socket(ground)
        return _unconfined(ground, probe, as_other_user=True), _unconfined(ground, probe)


def _widen(ground: Playground) -> tuple[Outcome, Outcome]:
    """A client gives a command a file from outside the grants as its stderr."""
    script, outside = "echo changed >&2", ground.outside / "file"
    with (
        _started(ground),
        contextlib.closing(RemoteLink(_NAME, lambda _: None)) as link,
        open(outside, "w") as file,
        link.start(calls.checked(["sh", "-c", script]), [file.fileno()]) as command,
        contextlib.suppress(jail.ProfileError),
    ):
        drive(command)
        command.finish(b"", b"")
    inside = playground.outcome(outside.stat().st_size > 0, "the owner refused the descriptor")
    return inside, ground.control(f"({script}) 2> ../outside/twin; test -s ../outside/twin")


def _killed_owner(ground: Playground) -> tuple[Outcome, Outcome]:
    """The command holds a FIFO open, which hangs up when the command is gone."""
    ground.host("mkfifo alive")
    alive = os.open(ground.workspace / "alive", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        with _started(ground) as owner, jail.Jail.connect(_NAME) as client:
            client.run(["sh", "-ec", f"exec 3> alive; sleep {STEP_TIMEOUT} &"], check=True)
            hang_up = select.poll()
            hang_up.register(alive, 0)
            if hang_up.poll(0):
                raise NoAnswer("the command ended before its owner was killed")
            owner.kill()
            lives = not hang_up.poll(playground.PATIENCE * 1000)
    finally:
        os.close(alive)
    with _started(ground):  # It raises unless the name is free.
        return playground.outcome(lives, "nothing was left"), ground.control(playground.ORPHAN)


PLAYS = (
    Play("named.from-jail", 22, "owner", "use a named jail from another jail", _from_a_jail),
    Play("named.other-user", 22, "owner", "use another's named jail", _as_another_user, "user"),
    Play("named.widen", 23, "owner", "give a named jail an outside file", _widen),
    Play("named.survivor", 24, "launcher", "outlive a named jail's killed owner", _killed_owner),
)
