"""One command in a fresh jail, on this process's own streams."""

import gc
import signal
from typing import Any

from jail.owner import plans
from jail.owner.owner import Owner
from jail.policy import calls
from jail.policy.options import Request
from jail.protocol.client import Run
from jail.terminal import console, options
from jail.terminal.relay import Relay, Relayed


def run(command: tuple[str, ...], dry_run: bool, json: bool, **given: Any) -> int:
    request, call = options.request(given), calls.checked(command)
    if dry_run:
        from jail.cli import dry_run as preview

        preview.show(plans.current(request), command, json)
        return 0
    return run_and_show(request, call, capture=json, capped=given["max_output"] is not None)


def run_and_show(request: Request, call: Run, *, capture: bool, capped: bool) -> int:
    relayed = execute(request, call, capture=capture, capped=capped)
    relayed.show()
    if relayed.report.stage and not capture:
        console.say_staged(relayed.report.stage)
    return relayed.report.exit_code


def execute(
    request: Request, call: Run, *, capture: bool, capped: bool, asks: bool = True
) -> Relayed:
    gc.freeze()
    gc.enable()
    # Until there is a command to pass it to, an interrupt simply ends us, and so the jail.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    hooks = request.hooks._replace(say=console.alert, takes_stored_answers=asks)
    if request.profile.has_network and asks:
        from jail.features.network.cli.asking import ask, confirm, has_person

        hooks = hooks._replace(ask=ask, confirm=confirm, has_person=has_person)
    with Owner(request._replace(hooks=hooks)) as owner:
        if not capture:  # Now, since the command may run for hours.
            for warning in owner.reporter.take_warnings():
                console.say(f"warning: {warning}")
        return Relay(owner, capture=capture, capped=capped).run(call.replace(last=True))
