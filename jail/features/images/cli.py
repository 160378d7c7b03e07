"""`jail images`."""

import functools
import os
import shlex
import time
from typing import Any, Self

import click

from jail import places
from jail.errors import host_failures
from jail.features.images.storage import changes, store
from jail.terminal import completion, console

_json_option = click.option("--json", "as_json", is_flag=True, help="Print one list.")
_quiet_option = click.option("--quiet", "-q", is_flag=True, help="Show no progress.")


def image_names(given: dict[str, Any]) -> list[str]:
    return store.names(places.state_dir())


class _Progress:
    """On a terminal, one line that changes. Elsewhere, a line for each step and every 5 s."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._in_place = quiet, os.isatty(2)
        self._step, self._due = "", 0.0

    def show(self, step: str, done: int, total: int | None = None) -> None:
        if self._quiet or (step == self._step and time.monotonic() < self._due):
            return
        self._step, self._due = step, time.monotonic() + (0.1 if self._in_place else 5)
        line = f"{step}: {_size(done)}" + (f" of {_size(total)}" if total else "")
        if self._in_place:
            os.write(2, f"\rjail: {line}\x1b[K".encode())
        else:
            console.say(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_place and self._step:
            os.write(2, b"\r\x1b[K")


def _size(size: int) -> str:
    return f"{size / 2**20:.1f}M"


@click.group(invoke_without_command=True)
@_json_option
@click.pass_context
def images(ctx: click.Context, as_json: bool) -> None:
    """Import, build, list, remove and export the root filesystems that --image runs."""
    if not ctx.invoked_subcommand:
        ctx.invoke(list_images, as_json=as_json)


@images.command("list")
@_json_option
def list_images(as_json: bool) -> None:
    """List the images."""
    with host_failures("list the images"):
        found = changes.listing(places.state_dir())
    if as_json:
        console.show_json([_as_json(image) for image in found])
    elif found:
        console.show_table([("NAME", "DIGEST", "SIZE", "LAST USED"), *map(_row, found)])


def _as_json(image: changes.Listed) -> dict[str, object]:
    times = {"created": image.created, "last_used": image.last_used}
    return image._asdict() | {key: console.timestamp(value) for key, value in times.items()}


def _row(image: changes.Listed) -> tuple[str, ...]:
    used = "in use" if image.in_use else console.timestamp(image.last_used)
    return image.name or "(no name)", image.digest[7:19], _size(image.size), used


@images.command("import")
@click.argument("source")
@click.option("--name", required=True, help="What --image will call it.")
@click.option("--max-size", metavar="SIZE", help="The most that it may unpack to, such as 100G.")
@_quiet_option
def import_(source: str, name: str, max_size: str | None, quiet: bool) -> None:
    """Store an image.

    SOURCE is a directory, a root filesystem tarball, an OCI layout or archive, what `docker save`
    wrote, `-` for standard input, or docker://REFERENCE. PATH:TAG picks one image of several.
    """
    from jail.features.images.api.importing import import_image

    with _Progress(quiet) as progress:
        image = import_image(source, name, max_size=max_size, on_progress=progress.show)
    console.show(f"imported: {name} ({_size(image.size)}, {image.digest})")
    if image.lost_owners:
        console.say(
            "warning: its files' owners are lost, for want of subordinate ids; see `jail doctor`"
        )
    if image.user:
        console.say(f"its USER is {image.user:.200}; `--as image` runs a command as that user")
    if image.entrypoint:
        words = shlex.join(image.entrypoint)
        console.say(
            f"its entry point is `{words:.200}`; a jail runs only the command that you give"
        )


@images.command()
@click.argument("context", metavar="DIR")
@click.option("--name", required=True, help="What --image will call it.")
@click.option("--file", "-f", metavar="FILE", help="In place of DIR/Dockerfile.")
@click.option("--build-arg", "pairs", metavar="A=B", multiple=True, help="A value for an ARG.")
@click.option("--target", metavar="STAGE", help="The stage to build, in place of the last.")
@click.option("--allow-host", metavar="HOST", multiple=True, help="A host that it may reach.")
@click.option("--timeout", metavar="TIME", help="For the whole build. The default is 1h.")
@click.option("--memory", metavar="SIZE", help="The default is 8G.")
@click.option("--disk", metavar="SIZE", help="With its copies of the bases. The default is 32G.")
@click.option("--quiet", "-q", is_flag=True, help="Show its last lines, and only if it fails.")
def build(context: str, name: str, pairs: tuple[str, ...], quiet: bool, **more: Any) -> None:
    """Build a Dockerfile, and store the image.

    It reads only DIR and the images that it names, and reaches only the hosts that you name.
    """
    from jail.features.images.building.api import build_image

    for pair in pairs:
        if "=" not in pair:
            raise click.UsageError(f"--build-arg {pair!r} has no value: write NAME=VALUE.")
    build_args = dict(pair.split("=", 1) for pair in pairs)
    show = None if quiet else functools.partial(click.echo, err=True)
    image = build_image(context, name, build_args=build_args, on_output=show, **more)
    console.show(f"built: {name} ({_size(image.size)}, {image.digest})")


@images.command()
@click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=completion.of(image_names)
)
def remove(names: tuple[str, ...]) -> None:
    """Remove images, and the layers that no other needs."""
    try:
        for name in names:
            with host_failures(f"remove the image {name}"):
                changes.remove_name(places.state_dir(), name)
            console.show(f"removed: {name}")
    finally:
        changes.collect(places.state_dir())


@images.command()
@click.argument("name", shell_complete=completion.of(image_names))
@click.argument("destination", metavar="DEST")
@_quiet_option
def export(name: str, destination: str, quiet: bool) -> None:
    """Write an OCI layout, or an OCI archive if DEST ends in .tar. Its tag is `latest`."""
    from jail.features.images.api import exporting

    with host_failures(f"export {name}"), _Progress(quiet) as progress:
        exporting.export(
            places.state_dir(), name, destination, lambda done: progress.show("packing", done)
        )
    console.show(f"exported: {name} to {destination}")
