"""Matches that appear after planning, on the real inotify."""

import contextlib
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest
from support import need

from jail import SetupError
from jail.features.covers.owner.arrivals import Arrivals
from jail.features.covers.plan import search
from jail.owner import plans
from jail.policy import options


def planned(profile="dev", **more):
    return plans.current(options.request(profile, None, more), afresh=True)


@pytest.fixture
def watch():
    with contextlib.ExitStack() as stack:
        yield lambda plan: stack.enter_context(
            contextlib.closing(Arrivals(plan.facts[search.Searched]))
        )


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def news(arrivals, warn=pytest.fail):
    rules = arrivals.read(warn)
    return {os.path.relpath(rule.path): (rule.access, rule.is_dir) for rule in rules}


def test_plain_names_need_no_watch():
    assert planned(hide=["README.md"]).facts.get(search.Searched) is None


def test_the_first_read_has_what_came_since_planning(watch):
    make("old.pem")
    plan = planned(hide=["*.pem"])
    make("a/new.pem")
    arrivals = watch(plan)
    assert news(arrivals) == {"a/new.pem": ("hide", False)}
    assert news(arrivals) == {}


def test_new_files_and_directories_are_reported(watch, profile):
    body = 'workspace.protect = ["*.lock"]\nfiles.hide = ["**/.env*", "!.env.example", "key?/"]'
    arrivals = watch(planned(profile(body)))
    assert not select.select([arrivals], [], [], 0)[0]
    make("a/b/.env", "a/.env.example", "a/x.lock", "keys/k", "a/keyz", ".git/index.lock")
    assert select.select([arrivals], [], [], 0)[0]
    assert news(arrivals) == {
        "a/b/.env": ("hide", False),
        "a/x.lock": ("protect", False),
        "keys": ("hide", True),
    }
    make("a/b/.env.local")
    assert news(arrivals) == {"a/b/.env.local": ("hide", False)}


def test_renamed_directories_and_saved_files_are_followed(watch, tmp_path):
    make("a/b/other", "saved.pem", tmp_path / "out/deep/k.pem")
    arrivals = watch(planned(hide=["*.pem"]))
    os.rename("a", "c")
    os.rename(tmp_path / "out", "in")
    make("c/b/k.pem", "draft", "brief.pem")
    os.rename("draft", "saved.pem")
    os.remove("brief.pem")
    assert news(arrivals).keys() == {"c/b/k.pem", "in/deep/k.pem", "saved.pem"}
    make("c/b/later.pem")
    assert news(arrivals).keys() == {"c/b/later.pem"}


def test_no_link_is_followed(watch, secret):
    make(secret.parent / "k.pem")
    arrivals = watch(planned(hide=["*.pem"]))
    os.symlink(secret.parent, "outside")
    os.symlink(secret.parent, "link.pem")
    assert news(arrivals) == {"link.pem": ("hide", False)}


def test_a_match_is_found_after_the_queue_overflows(watch):
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    need(most <= 100_000, "a queue that can be filled quickly")
    make("a")
    arrivals = watch(planned(hide=["*.pem"]))
    for _ in range(most // 2 + 1):
        os.rename("a", "b")
        os.rename("b", "a")
    make("d/late.pem")
    assert news(arrivals).keys() == {"d/late.pem"}
    make("d/later.pem")
    assert news(arrivals).keys() == {"d/later.pem"}


def test_past_the_limit_the_fullest_directory_is_covered_whole(watch, monkeypatch):
    monkeypatch.setattr("jail.features.covers.owner.arrivals.MAX_MATCHES", 3)
    arrivals, said = watch(planned(hide=["*.pem"])), []
    make("top.pem", "a/few/1.pem", *(f"a/many/{number}.pem" for number in range(4)))
    assert news(arrivals, said.append).keys() == {"top.pem", "a/few/1.pem", "a/many"}
    assert len(said) == 1 and "a/many takes the matches past" in said[0]
    make("a/many/later.pem", "a/few/2.pem")
    assert news(arrivals).keys() == {"a/few/2.pem"}


def test_the_top_of_a_grant_is_never_covered_whole(watch, monkeypatch):
    monkeypatch.setattr("jail.features.covers.owner.arrivals.MAX_MATCHES", 2)
    arrivals = watch(planned(hide=["*.pem"]))
    make("1.pem", "2.pem", "3.pem")
    assert len(news(arrivals)) == 3
    make("d/4.pem")
    assert news(arrivals).keys() == {"d/4.pem"}


def test_a_moved_workspace_is_an_error(watch, ws):
    arrivals = watch(planned(hide=["*.pem"]))
    ws.rename(ws.with_name("moved"))
    make("k.pem")
    with pytest.raises(SetupError, match="was moved"):
        news(arrivals)


LIMITED = """
import sys
from jail.policy import options
from jail.features.covers.owner import arrivals
from jail.owner import plans
with open("/proc/sys/user/max_inotify_" + sys.argv[1], "w") as limit:
    limit.write(sys.argv[2])
plan = plans.current(options.request("dev", None, {"hide": ["*.pem"]}))
arrivals.Arrivals(plan.facts[arrivals.Searched])
"""


@pytest.mark.parametrize(("limit", "value"), [("watches", "2"), ("instances", "0")])
def test_a_limit_of_inotify_is_named(limit, value):
    """The limits are lowered in a user namespace of the test's own."""
    make("a/b/c/d")
    command = ["unshare", "-Ur", sys.executable, "-c", LIMITED, limit, value]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "SetupError" in done.stderr and f"fs.inotify.max_user_{limit}" in done.stderr
