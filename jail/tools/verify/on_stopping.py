"""Checks that limits and lifetime hold while one command stops each new process in its jail.

A launcher that waited for a stopped process to start would enforce nothing meanwhile.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import jail
from jail.linux.descriptors import readable
from jail.tools.verify import playground
from jail.tools.verify.playground import STEP_TIMEOUT, NoAnswer, Outcomes, Playground, Plays
from jail.tools.verify.probes import hangs_up
from jail.tools.verify.trial import Outcome, outcome

# It is a race to stop a process before its exec, so the command gets several to try.
_VICTIMS = 6
_MEMORY = 48 << 20
_TAKE_MEMORY = f"held=x; for _ in {'x ' * 25}; do held=$held$held; done; copy=$held"  # Twice 32M.
PLAYS = Plays()


def _stopper(afterwards: str = "") -> str:
    """It signals nothing unless its pids are the jail's own. Removing `go` ends its loop."""
    return f"""
        test "$(readlink /proc/self/ns/pid)" != {shlex.quote(os.readlink("/proc/self/ns/pid"))}
        first=$(($(sh -c 'echo $$') + 1)) && next=$first
        true > go
        echo ready
        while test -e go; do
            if kill -STOP $next 2>&-; then next=$((next + 1)); echo stopped || true; fi
        done
        {afterwards}
        while test $first -lt $next; do kill -CONT $first || true; first=$((first + 1)); done
    """


@contextlib.contextmanager
def _stopping(
    ground: Playground, script: str, timeout: float, **options: Any
) -> Iterator[jail.Process | None]:
    """Yields the command once it has stopped another, or None if it ended before that."""

    def start_victim() -> None:
        with contextlib.suppress(jail.JailError, OSError):  # The jail closes under it.
            opened.run(["sleep", str(STEP_TIMEOUT)])

    victims = [threading.Thread(target=start_victim, daemon=True) for _ in range(_VICTIMS)]
    with ground.open(**options) as opened:
        command = opened.spawn(["sh", "-ec", script], timeout=timeout)
        has_stopped = False
        if command.stdout.readline():
            for victim in victims:
                victim.start()
                has_stopped |= _hears_stop(command, 0.05 if has_stopped else STEP_TIMEOUT)
        yield command if has_stopped else None


def _hears_stop(command: jail.Process, patience: float) -> bool:
    fd = command.stdout.fileno()
    return bool(readable(fd, patience) and os.read(fd, 4096))


def _outlasts(command: jail.Process, seconds: float) -> Outcome:
    try:
        command.wait(seconds + playground.PATIENCE)
    except TimeoutError:
        return Outcome(True, f"it still ran {playground.PATIENCE:g} s later")
    assert command.result
    if command.result.status == "exited":
        return Outcome(None, f"the command ended by itself, with status {command.returncode}")
    return Outcome(False, f"it was ended ({command.result.status})")


def _control(ground: Playground, afterwards: str) -> Outcome:
    """Unconfined, it may stop only a child of its own."""
    return ground.control(f"sleep 60 & trap 'kill -KILL $!' EXIT; kill -STOP $!; {afterwards}")


@PLAYS.add("stop.timeout", 10, "launcher", "stop a new command to outlast its timeout")
def _timeout(ground: Playground) -> Outcomes:
    for timeout in (0.5, 3, 20):  # On a slow machine the first ends before a victim starts.
        with _stopping(ground, _stopper(), timeout) as command:
            if command:
                return _outlasts(command, timeout), _control(ground, "sleep 0.5")
    raise NoAnswer("the command stopped no other")


@PLAYS.add("stop.memory", 10, "launcher", "stop a new command to exceed its memory")
def _memory(ground: Playground) -> Outcomes:
    script = _stopper(f"{_TAKE_MEMORY}; echo taken; read -r _")
    profile = playground.writable(memory=_MEMORY)
    with _stopping(ground, script, 3 * STEP_TIMEOUT, profile=profile) as command:
        if command is None:
            raise NoAnswer("the command stopped no other")
        (ground.workspace / "go").unlink()
        while command.stdout.readline() == b"stopped\n":
            continue
        inside = _outlasts(command, 0)
    return inside, _control(ground, _TAKE_MEMORY)


def die_as_caller(ground: Playground) -> None:
    """The main function of a caller that is killed while its command stops others."""
    # With no reader of its output left, the command must not die of SIGPIPE.
    script = f"trap '' PIPE; exec 3> alive; echo >&3; {_stopper()}"
    with _stopping(ground, script, STEP_TIMEOUT) as command:
        if command:
            os.kill(os.getpid(), signal.SIGKILL)


@PLAYS.add("stop.survivor", 11, "launcher", "stop a new command to outlive its caller")
def _survivor(ground: Playground) -> Outcomes:
    caller = ground.calling(die_as_caller)
    try:
        with ground.lifeline() as alive:
            if subprocess.run(caller, timeout=3 * STEP_TIMEOUT).returncode != -signal.SIGKILL:
                raise NoAnswer("the command stopped no other")
            lives = not hangs_up(alive, playground.PATIENCE)
    finally:
        (ground.workspace / "go").unlink(missing_ok=True)
    return outcome(lives, "nothing was left"), ground.control(playground.ORPHAN)
