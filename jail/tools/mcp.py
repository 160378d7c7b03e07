"""`jail mcp`."""

import importlib.util
import os
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from jail.errors import SetupError
from jail.features.named.cli.commands import complete_name
from jail.terminal import console, options

if TYPE_CHECKING:
    from jail import Jail
    from jail.agents import Toolbox


@click.command()
@options.jail_options(table=options.RESUMING)
@click.option(
    "--name",
    metavar="NAME",
    help="Serve this named jail, with the grants that it has.",
    shell_complete=complete_name,
)
def mcp(name: str | None, **given: Any) -> int:
    """Serve one jail's tools to an MCP client, on stdin and stdout."""
    import asyncio

    from jail import Jail
    from jail.agents import Toolbox
    from jail.features.network.cli.asking import ask, confirm

    if name is not None:
        _refuse_options(given)
    keywords = options.keywords(given)
    if name is None:  # Questions come on /dev/tty, never on stdio.
        keywords["confirm"] = confirm
        if options.request(given).profile.ask:
            keywords["ask"] = ask
    try:
        from jail.agents.mcp_server import serve
    except ImportError:
        raise SetupError("`jail mcp` needs the MCP SDK: pip install 'agent-jail[mcp]'") from None

    async def run(jail: Jail, toolbox: Toolbox) -> None:
        def leave(number: int) -> None:
            _finish(jail, toolbox)
            os._exit(128 + number)  # The SDK's thread that reads stdin cannot be woken.

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, leave, number)
        await serve(toolbox)

    with Jail(**keywords) if name is None else Jail.connect(name) as jail:
        toolbox = Toolbox(jail)
        _announce(jail, toolbox)
        try:
            asyncio.run(run(jail, toolbox))
        except* BrokenPipeError:
            pass  # The client has gone.
        finally:
            _finish(jail, toolbox)
    return 0


def _refuse_options(given: dict[str, Any]) -> None:
    """Even one that repeats a default: `-p reader` would not make the named jail a reader."""
    source = click.get_current_context().get_parameter_source
    for option in given:
        if source(option) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError(
                f"--{option.replace('_', '-')} cannot go with --name: a named jail keeps the "
                "options that `jail start` gave it."
            )


def _announce(jail: "Jail", toolbox: "Toolbox") -> None:
    console.say(f"serving {', '.join(toolbox.names)} under profile {jail.profile.name}")
    if "run_python" in toolbox.names or not jail.why("exec", "python3").allowed:
        return
    if importlib.util.find_spec("ipykernel") is None:
        fix = "pip install 'agent-jail[python]'"
    else:
        option = "--read" if jail.profile.allow_exec is None else "--allow-exec"
        fix = f"grant this one with {option} {shlex.quote(sys.prefix)}"
        if jail.name:
            fix += ", as an option of `jail start`"
    console.say(f"run_python needs a Python in the jail that has ipykernel: {fix}")


def _finish(jail: "Jail", toolbox: "Toolbox") -> None:
    toolbox.close()
    jail.close()
    if (stage := jail.stage) and not jail.name:  # A named jail goes on in its stage.
        console.say_staged(stage)
