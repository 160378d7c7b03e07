"""`jail mcp`."""

import importlib.util
import os
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from jail.cli import console, options
from jail.errors import SetupError

if TYPE_CHECKING:
    from jail import Jail
    from jail.agents import Toolbox


@click.command()
@options.jail_options()
def mcp(**given: Any) -> int:
    """Serve one jail's tools to an MCP client, on stdin and stdout."""
    import asyncio

    from jail import Jail
    from jail.agents import Toolbox
    from jail.cli.asking import ask

    keywords = options.keywords(given)
    if options.request(given).profile.ask:
        keywords["ask"] = ask  # On /dev/tty, never on stdio.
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

    with Jail(**keywords) as jail:
        toolbox = Toolbox(jail)
        _announce(jail, toolbox)
        try:
            asyncio.run(run(jail, toolbox))
        except* BrokenPipeError:
            pass  # The client has gone.
        finally:
            _finish(jail, toolbox)
    return 0


def _announce(jail: "Jail", toolbox: "Toolbox") -> None:
    console.say(f"serving {', '.join(toolbox.names)} under profile {jail.profile.name}")
    if "run_python" in toolbox.names or not jail.why("exec", "python3").allowed:
        return
    if importlib.util.find_spec("ipykernel") is None:
        fix = "pip install 'agent-jail[python]'"
    else:
        option = "--read" if jail.profile.allow_exec is None else "--allow-exec"
        fix = f"grant this one with {option} {shlex.quote(sys.prefix)}"
    console.say(f"run_python needs a Python in the jail that has ipykernel: {fix}")


def _finish(jail: "Jail", toolbox: "Toolbox") -> None:
    toolbox.close()
    jail.close()
    if stage := jail.stage:
        console.say_staged(stage)
