"""`jail exec`. All that it imports is light: it must cost little more than starting Python."""

from __future__ import annotations

import gc
import os

from jail.features.named.client.remote import RemoteLink
from jail.features.named.storage import names
from jail.linux import proc
from jail.protocol.client import Confirmation, Question, Report, Run
from jail.protocol.message import encode
from jail.terminal import console, plain
from jail.terminal.relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from jail.policy.options import Approval

OPTIONS = (
    plain.CWD,
    plain.ENV,
    plain.AS,
    plain.TIMEOUT,
    plain.JSON,
    plain.Option("--detach", None, "Leave it running, with no default timeout. Prints its id."),
)


def options_first(words: Sequence[str]) -> list[str]:
    """Options may stand before NAME or after it. Returns OPTIONS -- NAME COMMAND."""
    known, rest = plain.by_spelling(OPTIONS), list(words)
    options: list[str] = []
    name: list[str] = []
    while rest and rest[0] != "--" and (rest[0].startswith("-") or not name):
        word = rest.pop(0)
        if not word.startswith("-"):
            name.append(word)
        elif word in known and known[word].metavar:
            if not rest:
                return [*options, word]  # For click to say that its value is missing.
            options += (word, rest.pop(0))
        else:
            options.append(word)
    return [*options, "--", *name, *(rest[1:] if rest[:1] == ["--"] else rest)]


def execute(
    command: tuple[str, ...],
    cwd: str | None,
    env: tuple[str, ...],
    timeout: str | None,
    json: bool,
    detach: bool,
    **more: str | None,
) -> int:
    """`command` starts with the jail's name. `more` has `as`. The owner checks the values."""
    gc.freeze()
    gc.enable()
    name, *argv = command
    link = RemoteLink(names.checked(name), console.alert, _ask if _has_terminal() else None)
    variables = tuple(plain.variables(env).items())
    run = Run(list(map(os.fsencode, argv)), cwd, variables, timeout, proc.umask())
    run.user = more["as"]
    if detach:
        return _detached(link, run, json)
    relayed = Relay(link, capture=json, capped=False).run(run)
    relayed.show()
    if not json and _needs_a_grant(relayed.report):
        console.say(
            f"a running jail's grants are fixed: run `jail stop {name}`, "
            "and add that option to its `jail start`"
        )
    return relayed.report.exit_code


def _needs_a_grant(report: Report) -> bool:
    """Whether the advice for a failure names an option that `jail exec` does not take."""
    words = (word for each in (*report.hints, *report.denials) for word in each[3].split())
    named = {word.rstrip(",;") for word in words if word.startswith("--")}
    return report.exit_code != 0 and bool(named - {"--timeout"})


def _detached(link: RemoteLink, run: Run, json: bool) -> int:
    from jail.features.named.messages import Detach, Listed

    listed = link.ask(Detach(encode(run)), Listed)
    if json:
        console.show_json({"id": listed.id})
    else:
        console.show(listed.id)
    if listed.has_executed:
        return 0
    for note in listed.notes:
        console.say(note)
    return listed.exit_code or console.FAILED


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True


def _ask(question: Question | Confirmation) -> Approval:
    from jail.features.network.cli import asking

    if isinstance(question, Confirmation):
        return asking.confirm(question.question)
    return asking.ask(question.host, question.port)
