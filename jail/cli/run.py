"""`jail run` and `jail shell`."""

import contextlib
import gc
import os
import signal
from typing import Any

import click

from jail.cli import console, options
from jail.cli.relay import Relay
from jail.policy import executed
from jail.policy.options import Request
from jail.result import Result
from jail.runtime import outcome, planner
from jail.runtime.command import Call
from jail.runtime.session import Session


@click.command(context_settings=options.TAKES_A_COMMAND)
@options.jail_options()
@click.option("--dry-run", is_flag=True, help="Print the whole plan and run nothing.")
@click.option("--json", "as_json", is_flag=True, help="Capture the output and print one Result.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], dry_run: bool, as_json: bool, **given: Any) -> int:
    """Run COMMAND in a fresh jail.

    Exits with the command's own status, 124 on a timeout, 125 if jail itself failed, 126 if the
    program is not allowed and 127 if it is not found.
    """
    request, call = options.request(given), Call.of(command)
    if dry_run:
        from jail.cli import dry_run as preview

        preview.show(planner.current(request), command, as_json)
        return 0
    result = execute(request, call, capture=as_json, capped=given["max_output"] is not None)
    if as_json:
        console.show_json(result.to_dict())
    else:
        explain(result)
    return result.exit_code


@click.command()
@options.jail_options("dev")
def shell(**given: Any) -> int:
    """Open an interactive shell in a jail, with no timeout unless one is given."""
    from jail.plan.explain import execution

    request = options.request(given | {"timeout": given["timeout"] or "none"})
    names = [os.path.basename(os.environ.get("SHELL", "")) or "bash", "bash", "sh"]
    plan = planner.current(request)
    name = next((name for name in names if execution(plan, name).allowed), "sh")
    call = Call.of([name], env={"SHELL": name, "PS1": "(jail) $ "})
    result = execute(request, call, capture=False, capped=given["max_output"] is not None)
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
