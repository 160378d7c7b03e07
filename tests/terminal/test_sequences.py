"""What a command's output can make the user's terminal do."""

import os
import re
import select
import shutil

import pytest
from hypothesis import given, strategies as st
from support import need
from terminal import COMMAND

from jail.terminal import answers, sequences
from jail.terminal.answers import Answers
from jail.terminal.sequences import Filter, Kind

COPY, PASTE = b"\x1b]52;c;Q0FOQVJZ\x07", b"\x1b]52;c;?\x07"
KNOWN = [
    "plain \u00e9\u4e16\U0001f600\u201d\t\r\n\a\b".encode(),
    b"caf\xe9 in Latin-1",
    b"\x1b[1;38:2::1:2:3m\x1b[4:3m\x1b[2J\x1b[10;20H\x1b(0q\x1b(B\x1b7\x1b8\x1bM\x1b[2 q",
    b"\x1b[?1049h\x1b[?1000;1006h\x1b[?2026h\x1b[?2004l\x1b[>4;2m\x1b[>7u\x1b[<u\x1b[22;0;0t",
    "\x1b]0;\u2733 title\x07\x1b]8;id=1;https://example.com\x1b\\link\x1b]8;;\x1b\\".encode(),
    b"\x1b]9;done\x07\x1b]9;4;1;50\x07\x1b]777;notify;a;b\x07\x1b]99;i=1:d=0:p=title;hi\x1b\\",
    b"\x1b[6n\x1b[c\x1b[>c\x1b[>0q\x1b[?u\x1b[?2026$p\x1b]11;?\x1b\\\x1b]10;?\x07",
    b"\x1bPq#0;2;0;0;0~~-\x1b\\",
    COPY,
]
UNKNOWN = [
    PASTE,
    b"\x1b]052;c;?\x1b\\",
    b"\x1b]5522;type=read;\x1b\\",
    b"\x1b[?5522h",
    b"\x1b]1337;Copy=:QQ==\x07",
    b"\x1b_Ga=q,t=f;L2E=\x1b\\",
    b"\x1b[21t",
    b"\x1b[5i",
    b"\x05",
    b"\x1bZ",
    b"\x1b%@",
    b"\x1b]50;?\x07",
    b"\x1b]9;7;program\x07",
    b"\x1bP$qtext\x1b\\",
    b"\x1bP+q6162\x1b\\",
    b"\x1bPtmux;\x1b" + PASTE + b"\x1b\\",
    b"\x1b]0;a\xc2\x9c\xc2\x9d52;c;?\x07",
    b"\x9d",
    b"\xc2\x9d",
]


def filtered(*pieces, admits=lambda kind, sequence: True):
    return b"".join(map(Filter(admits).feed, pieces))


@pytest.mark.parametrize("output", KNOWN + UNKNOWN)
def test_only_what_is_known_passes_however_it_is_cut(output):
    expected = b"<" + (output if output in KNOWN else b"") + b">"
    whole = b"<" + output + b">"
    assert filtered(whole) == filtered(*(bytes([byte]) for byte in whole)) == expected


PARTS = [b"\x1b", b"]", b"[", b"52;c;", b"?", b"QQ==", b"\x07", b"\\", b"\xc2", b"\x9d", b"6n"]


@given(st.lists(st.sampled_from([*PARTS, b"\x05", b"\x18", b"P", b"0;", *UNKNOWN]), max_size=20))
def test_leaving_something_out_never_joins_the_rest_into_a_sequence(pieces):
    asked = []
    shown = filtered(*pieces, admits=lambda *_: False)
    assert shown == filtered(b"".join(pieces), admits=lambda *_: False)
    assert filtered(shown + b".", admits=lambda *each: asked.append(each)) == shown + b"."
    assert not asked and b"\x1b]52" not in shown


def test_a_mode_is_judged_apart_from_its_neighbours():
    without_queries = {"admits": lambda kind, sequence: kind != Kind.QUERY}
    assert (
        filtered(b"\x1b[?25;5522;01004h\x1b[?1004l", **without_queries) == b"\x1b[?25h\x1b[?1004l"
    )


def test_an_endless_sequence_is_left_out():
    assert filtered(b"\x1b]0;", *[b"a" * sequences.LONGEST] * 3, b"\x1b", b"\\end") == b"end"


@pytest.mark.parametrize("route", ["run -p {}", "run -p {} --max-output 40", "exec work"])
@pytest.mark.parametrize("profile", ["dev", "agent"])
def test_the_clipboard_is_set_only_if_granted_and_never_read(terminal, named, ws, route, profile):
    (ws / "clip").write_bytes(PASTE + b"." * 40 + COPY)
    if route == "exec work":
        named("-p", profile)
    terminal.type(f"{COMMAND} {route.format(profile)} cat clip\n")
    shown = terminal.expect("outer> ")
    assert PASTE.decode() not in shown
    assert (COPY.decode() in shown) == (profile == "agent") == ("terminal.clipboard" not in shown)


def test_a_pipe_or_file_gets_every_byte(terminal, ws):
    (ws / "all").write_bytes(everything := b"".join(UNKNOWN) + bytes(range(256)) + b"\x1b[")
    terminal.type(f"{COMMAND} run cat all > file; {COMMAND} run cat all | cat > piped\n")
    terminal.expect("outer> ")
    assert (ws / "file").read_bytes() == (ws / "piped").read_bytes() == everything


def nothing_was_left(terminal):
    terminal.expect("outer> ")
    terminal.type("echo over$?\n")
    return "not found" not in terminal.expect(r"over\d[\s\S]*outer> |not found")


@pytest.mark.parametrize(
    ("query", "sent", "answer"),
    [
        (r"\033[6n", r"\[6n", "\x1b[1;1R"),
        (r"\033]11;?\007", r"\[c", "\x1b]11;rgb:0/0/0\x07\x1b[?62c"),
        (r"\033[?1004h", r"\[\?1004l\x1b\[c", "\x1b[I\x1b[?62c"),
    ],
)
def test_jail_waits_for_a_slow_terminals_answer(terminal, query, sent, answer):
    terminal.is_answering = False
    terminal.type(f"{COMMAND} run printf '{query}'\n")
    assert "outer> " not in terminal.expect(rf"\x1b{sent}[\s\S]*waiting for your terminal")
    terminal.type(answer)
    assert nothing_was_left(terminal)


def test_ctrl_c_ends_the_wait(terminal):
    terminal.is_answering = False
    terminal.type(f"{COMMAND} run printf '\\033[6n'\n")
    terminal.expect("Ctrl-C ends the wait")
    terminal.type("\x03")
    assert nothing_was_left(terminal)


def test_a_command_gets_its_answer_also_across_a_suspension(terminal, ws):
    script = r'stty raw -echo; printf "\033[6n"; kill -TSTP $$; read -d R a; echo "got ${a#??}"'
    (ws / "ask").write_text(script)
    terminal.is_answering = False
    terminal.type(f"{COMMAND} run -p dev bash ask\n")
    terminal.expect("waiting for your terminal")
    terminal.type("\x1b[3;4R")
    assert nothing_was_left(terminal)
    terminal.type("fg\n")
    terminal.expect("got 3;4")


def test_no_query_is_sent_while_jail_does_not_read_the_keyboard(terminal):
    terminal.type(f"{COMMAND} run printf 'a\\033[6n\\033[?1004hb' < /dev/null\n")
    assert "\nab" in terminal.expect("outer> ")


def test_a_terminal_that_never_answers_is_asked_no_more(monkeypatch):
    monkeypatch.setattr(answers, "TIME_FOR_A_FIRST_ANSWER", 0)
    owed, (reader, writer) = Answers(), os.pipe()
    with open(reader), open(writer):
        assert owed.expect("\x1b[6n") and owed.collect(reader, writer) == b""
        assert not owed.expect("\x1b[6n")


def test_keys_typed_after_the_last_answer_stay_for_the_shell():
    owed, (reader, writer) = Answers(), os.pipe()
    with open(reader), open(writer):
        assert owed.expect("\x1b[5n") and owed.expect("\x1b[6n")
        owed.notice(b"\x1b[1")
        os.write(writer, b";1Rls")
        assert owed.collect(reader, writer) == b";1R" and select.select([reader], [], [], 0)[0]


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        ("vim -u DEFAULTS README.md", ":q\r"),
        ("less README.md", "q"),
        ("tmux new 'cat README.md; read x'", "\r"),
    ],
)
def test_full_screen_programs_work(terminal, command, keys):
    need(shutil.which(program := command.split()[0]), program)
    terminal.type(f"{COMMAND} run -p dev {command}; echo status=$?\n")
    assert re.search(r"\x1b\[\?1049h", terminal.expect("TODO"))
    terminal.type(keys)
    assert "\x1b[?1049l" in terminal.expect("status=0")
    assert nothing_was_left(terminal)
