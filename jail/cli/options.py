"""The options that every jail-building subcommand takes."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from jail.policy import loading, options
from jail.policy.options import Request

F = TypeVar("F", bound=Callable[..., Any])

# Everything from the first word of the command on is the command's own.
TAKES_A_COMMAND = {"allow_interspersed_args": False}


def complete_profile(ctx: click.Context, param: click.Parameter, start: str) -> list[str]:
    return [name for name in loading.available() if name.startswith(start)]


def _grant(name: str, metavar: str, text: str) -> Callable[[F], F]:
    kind = click.Path(readable=False) if metavar == "PATH" else str
    return click.option(name, metavar=metavar, multiple=True, type=kind, help=text)


def jail_options(default_profile: str = "reader") -> Callable[[F], F]:
    decorators: list[Callable[[F], F]] = [
        click.option(
            "-p",
            "--profile",
            metavar="NAME|FILE",
            default=default_profile,
            show_default=True,
            shell_complete=complete_profile,
            help="What the jail grants.",
        ),
        click.option(
            "-w",
            "--workspace",
            metavar="DIR",
            type=click.Path(readable=False),
            help="Where the command starts, and relative paths too.  [default: here]",
        ),
        _grant("--read", "PATH", "Also let it read PATH."),
        _grant("--write", "PATH", "Also let it write PATH."),
        _grant("--hide", "PATH", "Hide PATH inside a grant."),
        _grant("--allow-exec", "PROGRAM", "Add a program to the allowlist."),
        _grant("--env", "NAME[=VALUE]", "Set a variable, or pass one of yours."),
        _grant("--allow-host", "HOST[:PORT]", "Let it reach this host, through the proxy."),
        _grant("--allow-port", "PORT", "Let it reach this port of your loopback."),
        _grant("--publish", "PORT", "Offer this port of the jail's on your loopback."),
        click.option("--ask", is_flag=True, help="Ask on the terminal about other hosts."),
        click.option("--stage", is_flag=True, help="Keep its changes to the workspace for review."),
        click.option("--timeout", metavar="30s", help='Wall time. "none" lifts any limit.'),
        click.option("--memory", metavar="512M", help="Memory of all its processes."),
        click.option("--cpus", metavar="0.5", help="Share of the CPUs."),
        click.option("--processes", metavar="64", help="Processes and threads."),
        click.option("--max-output", metavar="1M", help="Keep only the start and end of more."),
        click.option("--user", metavar="NAME", help="Run as this host user (root only)."),
        click.option("--agent-id", metavar="ID", help="Who is acting, for the audit log."),
        click.option("--task-id", metavar="ID", help="What for, for the audit log."),
    ]

    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The command line's options as the Python API's keyword arguments."""
    entries = (entry.partition("=") for entry in given["env"])
    env = {name: value if set_ else os.environ.get(name) for name, set_, value in entries}
    chosen = given | {"env": {name: value for name, value in env.items() if value is not None}}
    return {name: value for name, value in chosen.items() if value not in (None, (), {}, False)}


def request(given: dict[str, Any]) -> Request:
    rest = keywords(given)
    return options.request(rest.pop("profile"), rest.pop("workspace", None), rest)
