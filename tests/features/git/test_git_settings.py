import os

import pytest

from jail.features.git.plan.settings import UNREAD, executing_settings

pytestmark = pytest.mark.no_jail


def answer(ws, text):
    (ws / "config").write_text(text)
    return executing_settings(str(ws / "config"))


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("[core] hooksPath = x", "core.hookspath", "x"),
        ('[CORE]\nPager = "le"\\\nss # comment', "core.pager", "less"),
        ("\ufeff[core]\nfsmonitor = ./watch", "core.fsmonitor", "./watch"),
        ('[filter "A.b"]\nclean = c %f', "filter.A.b.clean", "c %f"),
        ("[diff.x]\ntextconv = t", "diff.x.textconv", "t"),
        ("[alias]\nx = !sh y", "alias.x", "!sh y"),
        ("[alias]\nx = rebase -x ./y", "alias.x", "rebase -x ./y"),
        ('[remote "o"]\nurl = ext::./y', "remote.o.url", "ext::./y"),
        ('[includeIf "onbranch:x"]\npath = y', "includeif.onbranch:x.path", "y"),
        ("[pager]\nlog = y\n[broken", "pager.log", "y"),
    ],
)
def test_a_setting_that_names_a_program_is_found_in_any_spelling(ws, text, key, value):
    assert answer(ws, text) == {key: (value,)}


def test_settings_that_run_nothing_are_left_out(ws):
    text = """[core]\nfsmonitor = true\n[alias]\nco = checkout\n[pager]\nlog = off
    [remote "o"]\nurl = ssh://[::1]/x\n[branch "b"]\nremote = o\n[submodule "s"]\nupdate = rebase"""
    assert answer(ws, text) == {}


def test_includes_are_followed_past_fifos_loops_and_broken_files(ws):
    os.mkfifo(ws / "fifo")
    (ws / "broken").write_text('[a]\nb = "')
    (ws / "more").write_text("[include]\npath = config\n[core]\neditor = touch ran\n")
    found = answer(ws, "[include]\npath = fifo\npath = /dev/zero\npath = broken\npath = more")
    assert found["core.editor"] == ("touch ran",) and not (ws / "ran").exists()


def test_a_file_too_large_to_parse_never_passes_for_unchanged(ws):
    text = "#" * 2**20 + "\n[core]\npager = x"
    assert answer(ws, text)[UNREAD] != answer(ws, text + "y")[UNREAD]
