"""The options that every jail-building subcommand takes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jail import feature_table
from jail.policy import options, profile_files
from jail.policy.options import Request
from jail.terminal import plain
from jail.terminal.plain import Option

F = TypeVar("F", bound=Callable[..., Any])

# Everything from the first word of the command on is the command's own.
TAKES_A_COMMAND = {"allow_interspersed_args": False}


SHARED = (
    Option("-p --profile", "NAME|FILE", "What the jail grants; see `jail profiles list`."),
    Option(
        "-w --workspace",
        "DIR",
        "The directory to work on. Relative paths start there.  [default: here]",
    ),
    plain.CWD,
    Option("--read", "PATH", "Also let it read PATH.", True),
    Option("--write", "PATH", "Also let it write PATH.", True),
    Option("--mount", "SRC:DST[:rw]", "Let it read SRC, or write it, at the path DST.", True),
    Option("--hide", "PATH", "Hide PATH, or what a pattern such as '*.pem' matches.", True),
    Option("--home", "NAME", "A home that lasts; 'project' is this workspace's own."),
    Option("--image", "NAME", "Run on this image, in place of the host's system."),
    Option("--root", None, "Be root in the image, with its other users."),
    plain.AS,
    Option("--allow-exec", "PROGRAM", "Add a program to the allowlist.", True),
    Option("--allow-syscall", "NAME", "Add a system call to the allowlist.", True),
    plain.ENV,
    Option("--allow-host", "HOST[:PORT]", "Let it reach this host.", True),
    Option("--allow-port", "PORT", "Let it reach this port of your loopback.", True),
    Option("--publish", "[OUTSIDE:]PORT", "Offer PORT on your loopback; 0:PORT picks one.", True),
    Option("--ask", None, "Ask on the terminal about other hosts."),
    Option("--ssh-agent", None, "Let ssh use your agent and known hosts; keys stay outside."),
    Option("--scratch", None, "An empty workspace that goes with the jail."),
    Option("--stage", None, "Keep its changes to the workspace for review."),
    Option("--checkpoint", None, "Keep what `jail undo` needs."),
    plain.TIMEOUT,
    Option("--memory", "512M", "Memory of all its processes."),
    Option("--cpus", "0.5", "Share of the CPUs."),
    Option("--processes", "64", "Processes and threads."),
    Option("--open-files", "1024", "Descriptors of each process."),
    Option("--file-size", "256M", "Size of each file."),
    Option("--tmp-size", "128M", "Size of /tmp and a private home together."),
    Option("--disk", "5G", "Its stage, scratch workspace, home and image layer together."),
    Option("--max-output", "1M", "Keep only the start and end of more."),
    Option("--explain", None, "Trace file calls, and report which were refused."),
    Option("--user", "NAME", "Run as this host user (root only)."),
    Option("--agent-id", "ID", "Who is acting, for the audit log."),
    Option("--task-id", "ID", "What for, for the audit log."),
)
RESUMING = (*SHARED, Option("--resume", "ID|last", "Go on in an existing stage."))
OF_RUN = (
    *RESUMING,
    Option("--dry-run", None, "Print the whole plan and run nothing."),
    plain.JSON,
)


def complete_profile(ctx: object, param: object, start: str) -> list[str]:
    return [name for name in profile_files.available() if name.startswith(start)]


def jail_options(profile: str = "reader", table: Sequence[Option] = SHARED) -> Callable[[F], F]:
    """Declare the options to click. `profile` is the default one."""
    import click

    from jail.terminal import completion

    def decorate(function: F) -> F:
        for option in reversed(table):
            more: dict[str, Any] = {"help": option.help, "multiple": option.repeats}
            more |= {"metavar": option.metavar} if option.metavar else {"is_flag": True}
            if option.metavar in ("PATH", "DIR"):
                more["type"] = click.Path(readable=False)
            if option.name == "profile":
                more.update(default=profile, show_default=True, shell_complete=complete_profile)
            elif option.name in feature_table.OPTION_VALUES:
                more["shell_complete"] = completion.of_option(option.name)
            function = click.option(*option.spellings.split(), **more)(function)
        return function

    return decorate


def plain_run(words: Sequence[str]) -> dict[str, Any] | None:
    given = plain.parse(OF_RUN, words)
    if given and given["profile"] is None:
        given["profile"] = "reader"
    return given


def keywords(given: dict[str, Any]) -> dict[str, Any]:
    """The command line's options as the Python API's keyword arguments."""
    chosen = given | {"env": plain.variables(given["env"])}
    chosen["image_user"] = chosen.pop("as", None)
    return {name: value for name, value in chosen.items() if value not in (None, (), {}, False)}


def request(given: dict[str, Any]) -> Request:
    rest = keywords(given)
    return options.request(rest.pop("profile"), rest.pop("workspace", None), rest)
