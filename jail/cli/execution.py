"""One command in a fresh jail, on this process's own streams."""

import contextlib
import gc
import signal
from typing import Any

from jail.cli import console, options
from jail.cli.relay import Relay
from jail.owner import outcome, planner
from jail.owner.command import Call
from jail.owner.owner import Session
from jail.policy import executed
from jail.policy.options import Request
from jail.result import Result


def run(command: tuple[str, ...], dry_run: bool, json: bool, **given: Any) -> int:
    request, call = options.request(given), Call.of(command)
    if dry_run:
        from jail.cli import dry_run as preview

        preview.show(planner.current(request), command, json)
        return 0
    result = execute(request, call, capture=json, capped=given["max_output"] is not None)
    if json:
        console.show_json(result.to_dict())
    else:
        explain(result)
    return result.exit_code


def execute(
    request: Request, call: Call, *, capture: bool, capped: bool, asks: bool = True
) -> Result[bytes]:
    gc.freeze()
    gc.enable()
    # Until there is a command to pass it to, an interrupt simply ends us, and so the jail.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    hooks = request.hooks._replace(say=console.say)
    if request.profile.ask and asks:
        from jail.cli.asking import ask

        hooks = hooks._replace(ask=ask)
    with contextlib.closing(Session(request._replace(hooks=hooks))) as session:
        return Relay(session, capture=capture, capped=capped).run(call._replace(last=True))


def explain(result: Result[bytes]) -> None:
    """Say what alerts have not. Programs try much in passing, so a success needs no excuse."""
    for denial in result.denials:
        alerted = denial.kind == "network" or (
            denial.kind == "syscall" and outcome.is_grave(denial)
        )
        if result.exit_code != 0 and not alerted:
            console.say(str(denial))
    if result.truncated:
        console.say("the output passed --max-output, so its middle was left out")
    for warning in result.warnings:
        if not warning.endswith(executed.WARNING):
            console.say(warning if result.status == "not_found" else f"warning: {warning}")
    if result.stage:
        console.say(
            f"staged as {result.stage}; see `jail diff`, then `jail apply` or `jail discard`"
        )
