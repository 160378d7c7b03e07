"""The subcommands, as click finds them."""

import importlib
import re
import signal

import click

from jail import version
from jail.terminal import console

# Each subcommand is imported only when it is used.
_GROUPS = {
    "jail.cli.run": "run shell",
    "jail.features.named.cli.commands": "start exec logs stop",
    "jail.cli.snapshot": "snapshot",
    "jail.features.explain.cli": "why",
    "jail.tools.learn.cli": "learn",
    "jail.tools.verify.cli": "verify",
    "jail.tools.profiles": "profiles",
    "jail.features.stage.cli": "stages diff apply discard",
    "jail.features.undo.cli": "undo checkpoints",
    "jail.features.network.cli.grants": "grants",
    "jail.features.homes.cli": "homes",
    "jail.features.images.cli": "images",
    "jail.tools.prune.cli": "prune",
    "jail.features.audit.cli.commands": "audit",
    "jail.tools.untrusted": "untrusted",
    "jail.tools.ps.cli": "ps kill publish",
    "jail.tools.doctor.cli": "doctor",
    "jail.tools.unit.cli": "unit",
    "jail.tools.mcp": "mcp",
}
_MODULES = {name: module for module, names in _GROUPS.items() for name in names.split()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = importlib.import_module(_MODULES[cmd_name])
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(version.VERSION, message="jail %(version)s")
@click.pass_context
def commands(ctx: click.Context) -> None:
    """Run untrusted commands in a closed-by-default jail."""
    # These use the state directory without making a plan, which would check it.
    name = ctx.invoked_subcommand or ""
    if name in ("stop", "homes", "images", "grants", "prune") or _MODULES.get(name) in (
        "jail.features.stage.cli",
        "jail.features.undo.cli",
        "jail.features.audit.cli.commands",
    ):
        from jail.plan import programs, secrets

        secrets.refuse_planted_state(programs.outside_a_plan())


def dispatch(words: list[str]) -> int:
    try:
        return int(commands.main(words or ["--help"], "jail", standalone_mode=False) or 0)
    except click.UsageError as error:
        path = error.ctx.command_path if error.ctx else "jail"
        message = re.sub(r"(?<=[:,])\n\t", " ", error.format_message())  # A list of choices.
        console.say(f"{message} See `{path} --help`.")
        return console.FAILED
    except click.Abort:
        return 128 + signal.SIGINT
