"""The top of the command line: finding the subcommand, and turning errors into exit statuses."""

import importlib
import os
import signal
import sys

import click

import jail
from jail.cli import console
from jail.errors import JailError, SetupError
from jail.runtime import forkserver

# Each subcommand is imported only when it is used.
_MODULES = {
    "run": "run",
    "shell": "run",
    "why": "why",
    "learn": "learn",
    "verify": "verify",
    "profiles": "profiles",
    "stages": "stages",
    "diff": "stages",
    "apply": "stages",
    "discard": "stages",
    "audit": "audit",
    "ps": "ps",
    "kill": "ps",
    "doctor": "doctor",
    "unit": "unit",
    "mcp": "mcp",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(f"jail.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(jail.__version__, message="jail %(version)s")
def commands() -> None:
    """Run untrusted commands in a closed-by-default jail."""


def _status() -> int:
    try:
        status = commands.main(sys.argv[1:] or ["--help"], "jail", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "jail"
        console.say(f"{error.format_message()} See `{path} --help`.")
    except click.Abort:
        return 128 + signal.SIGINT
    except SetupError as error:
        for line in str(error).split("\n"):  # A cause, then its fixes.
            console.say(line)
    except JailError as error:
        console.say(str(error))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        console.say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return console.FAILED


def main() -> None:
    status = _status()
    if sys.argv[1:2] == ["run"]:  # Taking the interpreter apart would cost a tenth of the run.
        forkserver.stop()
        os._exit(status)
    sys.exit(status)
