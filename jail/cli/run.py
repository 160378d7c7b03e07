"""`jail run` and `jail shell`."""

import os
from typing import Any

import click

from jail.cli import execution
from jail.owner import plans
from jail.plan import verdicts
from jail.policy import calls
from jail.terminal import options


@click.command(context_settings=options.TAKES_A_COMMAND)
@options.jail_options(table=options.OF_RUN)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(**given: Any) -> int:
    """Run COMMAND in a fresh jail.

    Exits with the command's own status, 124 on a timeout, 125 if jail itself failed, 126 if the
    program is not allowed and 127 if it is not found.
    """
    return execution.run(**given)


@click.command()
@options.jail_options("dev", options.RESUMING)
def shell(**given: Any) -> int:
    """Open an interactive shell in a jail, with no timeout unless one is given."""
    request = options.request(given | {"timeout": given["timeout"] or "none"})
    names = [os.path.basename(os.environ.get("SHELL", "")) or "bash", "bash", "sh"]
    plan = plans.current(request)
    name = next((name for name in names if verdicts.execution(plan, name).allowed), "sh")
    call = calls.checked([name], env={"SHELL": name, "PS1": "(jail) $ "})
    capped = given["max_output"] is not None
    return execution.run_and_show(request, call, capture=False, capped=capped)
