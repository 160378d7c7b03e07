"""What an open jail says of the covers that it got after its launch."""

import os
import shlex

import pytest
from staging import on_host

import jail


@pytest.mark.parametrize(
    ("hide", "path"),
    [("*.pem", "conf/a.pem"), ("conf/a", "conf.held-by-jail/a"), ("k*/", "keys/a")],
)
def test_the_hint_and_why_name_a_grant_that_works(hide, path):
    with jail.Jail("reader", hide=[hide]) as j:
        assert j.why("read", path).allowed
        on_host(f"mkdir -p $(dirname {path}); echo mine > {path}")
        (hint,), verdict = j.run(["cat", path]).hints, j.why("read", path)
    assert (hint.kind, verdict.reason) == ("hidden", jail.Reason.HIDDEN)
    assert hint.advice == verdict.hint and (hide in hint.cause or "renamed" in hint.cause)
    option, granted = shlex.split(hint.advice)[-2:]
    assert option == "--read"
    assert jail.run(["cat", path], "reader", hide=[hide], read=[granted]).stdout == b"mine\n"


def test_a_path_that_you_hid_by_name_is_put_down_to_your_rule():
    with jail.Jail("reader", hide=["later"]) as j:
        on_host("echo mine > later")
        (hint,) = j.run(["cat", "later"]).hints
    assert "files.hide" in hint.cause and hint.advice == "remove that rule"


@pytest.mark.parametrize("then", ["true", "mkdir conf"])
def test_a_jail_warns_if_it_goes_on_showing_a_directory_that_you_moved(then):
    with jail.Jail("dev", stage=True, hide=["conf/key"]) as j:
        on_host("mkdir conf; touch conf/key conf/old")
        assert "new jail" not in " ".join(j.run(["ls", "conf"], check=True).warnings)
        on_host(f"mv conf ../conf; {then}")
        done = j.run(["ls", "conf"])
    assert b"old" not in done.stdout or "only a new jail sees" in " ".join(done.warnings)


@pytest.mark.skipif(os.geteuid() == 0, reason="root can list any directory")
def test_why_knows_a_pinned_directory_that_was_hidden_whole():
    on_host("mkdir conf; touch conf/key conf/plain")
    with jail.Jail("dev", stage=True, hide=["conf/key"]) as j:
        for mode in (311, 755):
            on_host(f"chmod {mode} conf")
            j.run(["true"])
        assert j.run(["cat", "conf/plain"]).exit_code != 0
        assert "could not list" in j.why("read", "conf/plain").rule
