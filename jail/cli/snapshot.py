"""`jail snapshot`."""

import click

from jail.api.jail import Jail
from jail.features.named.cli.commands import complete_name
from jail.terminal import console


@click.command()
@click.argument("name", shell_complete=complete_name)
@click.argument("image")
def snapshot(name: str, image: str) -> None:
    """Store the files of the named jail NAME as the image IMAGE. Its commands pause meanwhile."""
    with Jail.connect(name) as running:
        console.show(f"{image}: {running.snapshot(image).digest}")
