"""`jail discard` asks on a terminal, and only there."""

from staging import staged
from terminal import COMMAND

import jail


def test_on_a_terminal_it_names_what_it_deletes_and_asks(terminal, ws):
    older, newer = staged("touch older"), staged("touch newer")
    for answer, status, left in [("", 1, 2), ("y", 0, 1)]:
        terminal.type(f"{COMMAND} discard; echo status=$?\n")
        question = terminal.expect(r"\[y/N\] |status=\d")
        assert "added   newer" in question and f"{newer.id} of {ws}" in question
        terminal.type(f"{answer}\n")
        terminal.expect(f"status={status}")
        assert len(jail.stages()) == left
    terminal.type(f"{COMMAND} discard --yes\n")
    assert "y/N" not in terminal.expect(f"discarded stage {older.id}")


def test_an_unreadable_stage_can_be_discarded_on_a_terminal(terminal):
    stage = jail.run(["mkdir", "-p", "d/" * 210], "dev", stage=True).stage
    terminal.type(f"{COMMAND} discard\ny\n")
    assert "directories deep" in terminal.expect(f"discarded stage {stage}")


def test_without_a_terminal_it_does_not_ask(cli):
    staged("touch a")
    assert cli("discard").returncode == 0 and not jail.stages()
