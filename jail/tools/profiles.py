"""`jail profiles`."""

import os

import click

from jail.errors import ProfileError
from jail.policy import profile_files, schema
from jail.policy.profile import Profile
from jail.terminal import console, options


@click.group(no_args_is_help=False)
def profiles() -> None:
    """List, show, check and import profiles."""


@profiles.command("list")
def list_() -> None:
    """List the profiles that can be used by name."""
    rows = []
    for name in sorted(profile_files.available()):
        try:
            rows.append((name, Profile.load(name).description))
        except ProfileError as error:
            rows.append((name, f"broken: {error}"))
    console.show_table(rows)


@profiles.command()
@click.argument("name", shell_complete=options.complete_profile)
def show(name: str) -> None:
    """Print a profile with everything that it extends folded in."""
    profile = Profile.load(name)
    for source in reversed(profile.sources):
        console.show(f"# from {source}")
    console.show_lines(schema.to_toml(schema.to_document(profile)))


@profiles.command()
@click.argument("file", type=click.Path(readable=False))
def check(file: str) -> None:
    """Check a profile file and those that it extends."""
    Profile.load(os.path.abspath(file) if os.path.isfile(file) else file).check_ports()
    console.show(f"{file}: ok")


@profiles.command("import")
@click.argument("file", type=click.Path(readable=False))
@click.option(
    "-w",
    "--workspace",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    metavar="DIR",
    help="Where the file's relative paths start. Default: the current directory.",
)
def import_(file: str, workspace: str) -> None:
    """Print the settings of Claude Code, fence or sandbox-runtime as a profile."""
    from jail.tools.importing import translate

    imported = translate.translate(file, workspace)
    console.show_lines(imported.toml)
    for note in imported.notes:
        console.say(note)
