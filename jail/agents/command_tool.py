"""`run_command`."""

import contextlib
import functools
import select
import signal
import threading

from jail.agents import reply, tool
from jail.agents.reply import Reply
from jail.agents.tool import Arguments, Tool
from jail.client.exchange import Exchange, encoded
from jail.owner.command import Call
from jail.owner.owner import Session
from jail.policy.profile import Profile
from jail.result import Result
from jail.text import printable

_GLANCE_MS = 100  # How soon a cancellation is seen.


def offered(session: Session, room: int) -> list[Tool]:
    profile = session.plan.profile
    if profile.allow_exec == ():
        return []
    command = 'The program and its arguments, such as ["ls", "-l"].'
    parameters = {
        "command": {"type": "array", "items": {"type": "string"}, "description": command},
        "cwd": tool.string(f"The directory to run in. The default is {session.plan.spec.cwd}."),
        "input": tool.string("Its standard input. The default is empty."),
        "timeout": tool.timeout_parameter(profile.timeout),
    }
    perform = functools.partial(_perform, session, room)
    return [Tool("run_command", _description(profile), parameters, ("command",), perform)]


def _description(profile: Profile) -> str:
    if profile.allow_exec is None:
        programs = 'For pipes or globs, run ["sh", "-c", SCRIPT].'
    else:
        programs = f"Only these programs are allowed: {', '.join(profile.allow_exec)}."
    hosts = [*profile.reachable, *(f"localhost:{port}" for port in profile.ports)]
    hosts += ["hosts that a person approves"] * profile.ask
    network = f"It can reach only: {', '.join(hosts)}." if hosts else "There is no network."
    return (
        "Run a program in a sandbox, with no implicit shell, and return its exit code and output. "
        f"{programs} {network} By policy, files outside the sandbox look missing."
    )


def _perform(
    session: Session, room: int, arguments: Arguments, cancelled: threading.Event
) -> Reply:
    limit = session.plan.profile.timeout
    seconds = tool.timeout(arguments, limit)
    call = Call.of(arguments["command"], arguments.get("cwd") or None, timeout=seconds)
    result = _run(session, call, encoded(arguments.get("input")), cancelled)
    failed = result.exit_code != 0
    # Neither stream may crowd out the other, but each gets the room that the other leaves.
    out_room = max(room // 2, room - len(result.stderr))
    stdout = reply.shortened(result.stdout, out_room)
    stderr = reply.shortened(result.stderr, room - len(stdout))
    denials = (d for d in result.denials if (d.kind, d.target) != ("limit", "timeout"))
    text = reply.lines(
        f"Exit code {result.exit_code}",
        tool.timed_out(seconds, limit) if seconds and result.status == "timeout" else "",
        stdout and f"stdout:\n{stdout}",
        stderr and f"stderr:\n{stderr}",
        "[the output passed the sandbox's limit, so its middle was left out]" * result.truncated,
        reply.explanation(denials, failed, result.stderr),
        _warnings(result),
    )
    return Reply(text, failed)


def _warnings(result: Result[str]) -> str:
    notes = (f"Note for the operator: {printable(warning)}" for warning in result.warnings)
    return reply.shortened("\n".join(notes), 1000)


def _run(
    session: Session, call: Call, data: memoryview | None, cancelled: threading.Event
) -> Result[str]:
    """As `Jail.run`, which another thread cannot stop."""
    with contextlib.closing(Exchange(session, call, data)) as exchange:
        command, poll = exchange.command, select.poll()
        for fd, events in exchange.waiting.items():
            poll.register(fd, events)
        killed = False
        while command.report is None and command.patience() != 0:
            if cancelled.is_set() and not killed:
                command.send_signal(signal.SIGKILL)
                killed = True
            for fd, _ in poll.poll(_GLANCE_MS):
                exchange.on_ready(fd)
                if fd not in exchange.waiting:
                    poll.unregister(fd)
                    exchange.release(fd)
        return exchange.result(text=True)
