"""`jail verify`."""

import signal
import sys
from typing import Any

import click

from jail.terminal import console, options, output
from jail.tools.verify.report import Check
from jail.tools.verify.run import examine


@click.command()
@options.jail_options()
@click.option("--json", "as_json", is_flag=True, help="Print the report as one object.")
@click.option(
    "--junit", metavar="FILE", type=click.Path(dir_okay=False), help="Also write JUnit XML."
)
def verify(as_json: bool, junit: str | None, **given: Any) -> int:
    """Try every forbidden action under this profile. Exits 0 only if each held or is granted."""
    request = options.request(given)
    if junit:
        output.check(junit, request.workspace)  # Before the wait.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the canaries are removed.

    def progress(check: Check) -> None:
        if not as_json:
            console.show(str(check))
            sys.stdout.flush()

    if not as_json:
        console.show(f"{'VERDICT':<13}{'CHECK':<28}{'LAYER':<13}PROMISE  A COMMAND TRIES TO")
    report = examine(request, progress)
    if as_json:
        console.show_json(report.to_dict())
    else:
        console.show_lines(f"\n{report}")
        console.show_lines(f"\nThe worst that a command can do under {report.profile!r}:")
        for line in report.worst_case:
            console.show(f"  {line}")
        sys.stdout.flush()
        for warning in report.warnings:
            console.say(f"warning: {warning}")
    if junit:
        output.write(junit, report.to_junit(), workspace=request.workspace)
    return 0 if report else 1
