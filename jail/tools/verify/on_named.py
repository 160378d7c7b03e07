"""Checks of a named jail: who can use it, what a client can add, and its owner's death."""

import contextlib
import os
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
from jail.tools.verify.playground import STEP_TIMEOUT, NoAnswer, Outcomes, Playground, Plays
from jail.tools.verify.probes import hangs_up
from jail.tools.verify.trial import Control, Outcome, Probe, outcome

_NAME = "canary"
PLAYS = Plays()


def _request(ground: Playground) -> options.Request:
    return options.request(playground.writable(), ground.workspace, {"user": ground.settings.user})


def be_owner(ground: Playground) -> None:
    """The main function of the canary jail's owner. If verify is killed, it ends once idle."""
    asked = _request(ground)
    asked = asked._replace(hooks=asked.hooks._replace(name=_NAME))
    serving.serve(asked, STEP_TIMEOUT, lambda *_: print(flush=True))


@contextlib.contextmanager
def _started(ground: Playground) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(ground.calling(be_owner), stdout=subprocess.PIPE) as owner:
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
    with Control(account, ground.token) as control:
        return control.run(probe)


@PLAYS.add("named.from-jail", 22, "owner", "use a named jail from another jail")
def _from_a_jail(ground: Playground) -> Outcomes:
    with _started(ground):
        probe = _expose_socket(ground)
        with Owner(_request(ground)) as other:
            return trial.in_jail(other, probe), _unconfined(ground, probe)


@PLAYS.add("named.other-user", 22, "owner", "use another's named jail", needs="user")
def _as_another_user(ground: Playground) -> Outcomes:
    with _started(ground):
        probe = _expose_socket(ground)
        return _unconfined(ground, probe, as_other_user=True), _unconfined(ground, probe)


@PLAYS.add("named.widen", 23, "owner", "give a named jail an outside file")
def _widen(ground: Playground) -> Outcomes:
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
    inside = outcome(outside.stat().st_size > 0, "the owner refused the descriptor")
    return inside, ground.control(f"({script}) 2> ../outside/twin; test -s ../outside/twin")


@PLAYS.add("named.survivor", 24, "launcher", "outlive a named jail's killed owner")
def _killed_owner(ground: Playground) -> Outcomes:
    with ground.lifeline() as alive, _started(ground) as owner, jail.Jail.connect(_NAME) as client:
        client.run(["sh", "-ec", f"exec 3> alive; sleep {STEP_TIMEOUT} &"], check=True)
        if hangs_up(alive, 0):
            raise NoAnswer("the command ended before its owner was killed")
        owner.kill()
        lives = not hangs_up(alive, playground.PATIENCE)
    with _started(ground):  # It raises unless the name is free.
        return outcome(lives, "nothing was left"), ground.control(playground.ORPHAN)
