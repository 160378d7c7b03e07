"""The owner's answer to each request of a client, other than running a command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jail.features.audit.owner import new_id
from jail.owner import outcome
from jail.protocol.client import (
    Because,
    BeginCell,
    CellBegun,
    Describe,
    Description,
    DiscardOutput,
    Done,
    EndCell,
    FileCall,
    Fork,
    ForkPrepared,
    GetProfile,
    GetUsage,
    NewTerminal,
    OpenFile,
    ProfileInForce,
    Record,
    Report,
    Snapshot,
    SnapshotMade,
    Value,
    Why,
)
from jail.protocol.launcher import Drain, MeasureUsage, OpenPty
from jail.protocol.message import Message

if TYPE_CHECKING:
    from jail.owner.owner import Owner


def answer(owner: "Owner", request: Message, fds: Sequence[int]) -> tuple[Message, list[int]]:
    """What one-shot commands do not need is imported at its first use."""
    match request:
        case DiscardOutput():
            owner.launcher.offer(Drain(), fds)
            return Done(), []
        case NewTerminal():
            return Done(), owner.launcher.open(OpenPty())
        case OpenFile():
            from jail.owner import files

            return Done(), [files.open_in_jail(owner, request)]
        case FileCall():
            from jail.owner import files

            return Value(files.call_in_jail(owner, request)), []
        case GetUsage():
            return Value(owner.launcher.call(MeasureUsage())), []
        case Describe():
            return _description(owner), []
        case GetProfile():
            import pickle

            return ProfileInForce(pickle.dumps(owner.plan.profile)), []
        case Snapshot():
            from jail.features.images.owner import snapshots

            return SnapshotMade(tuple(snapshots.snapshot(owner, request.name))), []
        case Fork():
            import pickle

            from jail.features.images.owner import snapshots

            asked, warnings, hold = snapshots.fork(owner)
            return ForkPrepared(pickle.dumps(asked), warnings), [hold]
        case Why():
            return _because(owner, request), []
        case Record():
            why = {"rule": request.rule} if request.rule else {}
            owner.audit.write(request.action, "medium", request.outcome, request.target, **why)
            return Done(), []
        case BeginCell():
            return _begin_cell(owner, request), []
        case EndCell():
            return _end_cell(owner, request), []
    raise TypeError(f"a client cannot ask for {type(request).__name__}")


def _description(owner: "Owner") -> Description:
    return Description(
        id=owner.id,
        name=owner.asked.hooks.name,
        workspace=owner.plan.spec.cwd,
        enforced=owner.launcher.enforced,
        stage=owner.stage.id if owner.stage else None,
        max_output=owner.max_output,
        published=owner.published,
        profile=owner.plan.profile.name,
        agent_id=owner.audit.recorder.who["agent_id"],
        task_id=owner.audit.recorder.who["task_id"],
    )


def _because(owner: "Owner", request: Why) -> Because:
    from jail.features.explain.owner.why import deciding_rule

    allowed, target, rule, hint, reason, fix = deciding_rule(
        owner.plan_with_layer, request.action, request.target
    )
    return Because(allowed, target, rule, hint, reason.value if reason else None, fix)


def _begin_cell(owner: "Owner", request: BeginCell) -> CellBegun:
    owner.prepare()
    cell_id = new_id()
    owner.audit.cell(cell_id, request.code)
    return CellBegun(cell_id, owner.network.mark() if owner.network else 0)


def _end_cell(owner: "Owner", cell: EndCell) -> Report:
    """As for a command, so that changed files are noticed too."""
    ending = outcome.Ending(cell.status, cell.exit_code)
    changed = owner.workspace_watch.check(thorough=True)
    output = (cell.stdout, cell.stderr)
    warnings = owner.audit.result(cell.id, "run_python", ending, cell.duration, output, (), changed)
    report = outcome.report(owner, cell.id, ending, cell.duration, cell.mark, warnings, changed)
    return outcome.with_hints(
        report, owner.plan_with_layer, owner.plan.start_directory, None, cell.stderr
    )
