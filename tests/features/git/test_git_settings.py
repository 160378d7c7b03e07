"""Which settings name a program, as git itself parses them."""

import pytest
from support import make_repository, reaching_the_host


@pytest.mark.parametrize(
    ("text", "is_run"),
    [
        ('[CORE]\nPager = "./r"\\\nun # comment', True),
        ("\ufeff[core]\nfsmonitor = ./run", True),
        ('[filter "A.b"]\nclean = ./run %f', True),
        ("[diff.x]\ntextconv = ./run", True),
        ("[alias]\nx = rebase -x ./run", True),
        ('[remote "o"]\nurl = ext::./run', True),
        ("[pager]\nlog = ./run\n[broken", True),
        ("[alias]\nco = checkout ./run", False),
        ('[remote "o"]\nurl = ./run', False),
    ],
)
def test_a_setting_that_names_a_program_is_found_in_any_spelling(ws, home, text, is_run):
    (ws / "run").touch()
    make_repository(ws)
    (home / ".gitconfig").write_text(text)
    assert reaching_the_host("run") == ([] if is_run else ["run"])
