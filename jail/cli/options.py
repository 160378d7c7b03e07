"""The options that every jail-building subcommand takes."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jail.policy import layers, options
from jail.policy.options import Request

F = TypeVar("F", bound=Callable[..., Any])

# Everything from the first word of the command on is the command's own.
TAKES_A_COMMAND = {"allow_interspersed_args": False}


class Option(NamedTuple):
    spellings: str
    metavar: str | None  # None for a switch.
    help: str
    repeats: bool = False

    @property
    def name(self) -> str:
        return self.spellings.rpartition("--")[2].replace("-", "_")


SHARED = (
    Option("-p --profile", "NAME|FILE", "What the jail grants."),
    Option(
        "-w --workspace",
        "DIR",
        "Where the command starts, and relative paths too.  [default: here]",
    ),
    Option("--read", "PATH", "Also let it read PATH.", True),
    Option("--write", "PATH", "Also let it write PATH.", True),
    Option("--hide", "PATH", "Hide PATH, or what a pattern such as '*.pem' matches.", True),
    Option("--allow-exec", "PROGRAM", "Add a program to the allowlist.", True),
    Option("--env", "NAME[=VALUE]", "Set a variable, or pass one of yours.", True),
    Option("--allow-host", "HOST[:PORT]", "Let it reach this host, through the proxy.", True),
    Option("--allow-port", "PORT", "Let it reach this port of your loopback.", True),
    Option("--publish", "PORT", "Offer this port of the jail's on your loopback.", True),
    Option("--ask", None, "Ask on the terminal about other hosts."),
    Option("--stage", None, "Keep its changes to the workspace for review."),
    Option("--timeout", "30s", 'Wall time. "none" lifts any limit.'),
    Option("--memory", "512M", "Memory of all its processes."),
    Option("--cpus", "0.5", "Share of the CPUs."),
    Option("--processes", "64", "Processes and threads."),
    Option("--max-output", "1M", "Keep only the start and end of more."),
    Option("--user", "NAME", "Run as this host user (root only)."),
    Option("--agent-id", "ID", "Who is acting, for the audit log."),
    Option("--task-id", "ID", "What for, for the audit log."),
)
OF_RUN = (
    *SHARED,
    Option("--dry-run", None, "Print the whole plan and run nothing."),
    Option("--json", None, "Capture the output and print one Result."),
)


def complete_profile(ctx: object, param: object, start: str) -> list[str]:
    return [name for name in layers.available() if name.startswith(start)]


def jail_options(profile: str = "reader", table: Sequence[Option] = SHARED) -> Callable[[F], F]:
    """Declare the options to click. `profile` is the default one."""
    import click

    def decorate(function: F) -> F:
        for option in reversed(table):
            more: dict[str, Any] = {"help": option.help, "multiple": option.repeats}
            more |= {"metavar": option.metavar} if option.metavar else {"is_flag": True}
            if option.metavar in ("PATH", "DIR"):
                more["type"] = click.Path(readable=False)
            if option.name == "profile":
                more.update(default=profile, show_default=True, shell_complete=complete_profile)
            function = click.option(*option.spellings.split(), **more)(function)
        return function

    return decorate


def plain_run(words: Sequence[str]) -> dict[str, Any] | None:
    """What click would make of `jail run WORDS`, if they are whole options and then a command.

    Importing click takes longer than building a jail. Help, mistakes and the rarer spellings give
    None, and are left to it.
    """
    known = {word: option for option in OF_RUN for word in option.spellings.split()}
    given: dict[str, Any] = {
        o.name: () if o.repeats else None if o.metavar else False for o in OF_RUN
    }
    given["profile"], rest = "reader", list(words)
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        if not rest or not (option := known.get(word)):
            return None
        value = rest.pop(0) if option.metavar else True
        given[option.name] = (*given[option.name], value) if option.repeats else value
    return given | {"command": tuple(rest)} if rest else None


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The command line's options as the Python API's keyword arguments."""
    entries = (entry.partition("=") for entry in given["env"])
    env = {name: value if set_ else os.environ.get(name) for name, set_, value in entries}
    chosen = given | {"env": {name: value for name, value in env.items() if value is not None}}
    return {name: value for name, value in chosen.items() if value not in (None, (), {}, False)}


def request(given: dict[str, Any]) -> Request:
    rest = keywords(given)
    return options.request(rest.pop("profile"), rest.pop("workspace", None), rest)
