"""`jail untrusted`."""

import contextlib
import os

import click

from jail.errors import JailError
from jail.features.stage.api.stages import stages
from jail.plan import grants, programs, secrets, untrusted as record
from jail.plan.host import Host
from jail.plan.rules import within
from jail.terminal import console
from jail.tools.ps import running


@click.group(invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="Print one list.")
@click.pass_context
def untrusted(ctx: click.Context, as_json: bool) -> None:
    """List the trees that a jail was able to write. jail trusts no program or link in them."""
    if ctx.invoked_subcommand:
        return
    rows = [
        {"path": path, "since": console.timestamp(since), "exists": os.path.lexists(path)}
        for path, since in sorted(record.entries(Host()))
    ]
    if as_json:
        console.show_json(rows)
    else:
        console.show_table(
            (row["since"], row["path"], "" if row["exists"] else "(gone)") for row in rows
        )


@untrusted.command()
@click.argument("path", type=click.Path(readable=False))
def clear(path: str) -> int:
    """Trust PATH and the trees below it again, once you have looked them over.

    For one of your named profiles, this trusts the file's present content.
    Exits 1 if PATH is still untrusted, because a tree above it is.
    """
    draft = programs.outside_a_plan()
    host = draft.host
    found = host.resolve(os.path.abspath(path))
    grants.refuse_planted(draft, found, path)
    if found.is_file and found.path in secrets.named_profiles(host):
        record.approve(host, found.path)
        console.show(f"trusted as it is now: {found.path}")
        return 0
    _refuse_while_in_use(found.path)
    cleared = record.clear(host, found.path)
    for tree in cleared:
        console.show(f"cleared: {tree}")
    if outer := record.Record(Host()).tree_of(found.path):
        console.say(f"{found.path} is still untrusted: {record.reason(outer)}")
        return 1
    if not cleared:
        console.say(f"{found.path} was not untrusted")
    return 0


def _refuse_while_in_use(top: str) -> None:
    """Whatever a running jail or a waiting stage put there next would be trusted."""
    on_record = record.Record(Host())
    for jail in running.jails():
        for tree in _writable(jail):
            if within(tree, top) and on_record.tree_of(tree):
                raise JailError(
                    f"jail {jail.id} may still write {tree}; end it with `jail kill {jail.id}`"
                )
    for stage in stages():
        if within(stage.workspace, top):
            raise JailError(
                f"stage {stage.id} would bring a jail's files into {stage.workspace}; "
                f"apply it first, or run `jail discard {stage.id}`"
            )


def _writable(jail: running.Running) -> list[str]:
    """Its workspace, and its read-write mounts, which have the names that the host has."""
    trees = [jail.labels["JAIL_WORKSPACE"]]
    with contextlib.suppress(OSError), open(f"/proc/{jail.init.pid}/mounts", "rb") as mounts:
        for _, point, _, flags, *_ in map(bytes.split, mounts):
            path = os.fsdecode(point.decode("unicode_escape").encode("latin-1"))
            inside = f"/proc/{jail.init.pid}/root{path}"
            with contextlib.suppress(OSError):
                if flags.startswith(b"rw") and os.path.samefile(inside, path):
                    trees.append(path)
    return trees
