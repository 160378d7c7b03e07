"""A stage that is diffed while its jail is open: `apply` brings in only what was shown."""

import pytest
from staging import GIT, on_host, staged
from support import git, make_repository, tree

import jail
from jail.features.stage.api import patch

WORK = """echo shown > a; ln -s a link; mkdir d; printf '\\0%020000d' 1 > binary; ln binary twin
echo 1 > kept; git add kept; git commit -qm shown
git init -q new; git -C new commit -qm x --allow-empty
"""


@pytest.fixture(autouse=True)
def repository(ws):
    (ws / "old").write_text("old\n")
    make_repository(ws)


def run(box, script):
    box.run(["sh", "-ec", GIT + script], check=True)


def left_out(done):
    return [change.path for change, why in done.left if "look again" in why]


@pytest.mark.parametrize("flags", [[], ["--all"]])
def test_all_arrives_if_the_jail_wrote_no_more(ws, cli, flags):
    with jail.Jail("dev", stage=True) as j:
        run(
            j, f"{WORK} echo ignored > .gitignore; touch ignored; git add a; git stash -q; echo > a"
        )
        assert cli("diff", *flags).returncode == 0
    assert jail.Stage(j.stage).apply().left == [] and jail.stages() == []
    assert git("log", "-1", "--format=%s") == "shown\n" and (ws / "ignored").exists()


@pytest.mark.parametrize(
    ("later", "path"),
    [
        ("touch -r a /tmp/t; echo other > a; touch -r /tmp/t a", "a"),
        ("chmod +x a", "a"),
        ("ln -sf old link", "link"),
        ("touch d/b", "d/b"),
        ("rm old", "old"),
        ("echo more >> binary", "twin"),
        ("git tag later", ".git/refs/tags/later"),
        ("git commit -q --amend -m other", ".git/refs/heads/main"),
        ("git -C new commit -qm later --allow-empty", "new/.git"),
    ],
)
def test_a_later_change_waits_for_another_look(ws, cli, later, path):
    with jail.Jail("dev", stage=True) as j:
        run(j, WORK)
        assert "+shown" in cli("diff").stdout
        run(j, later)
    stage = jail.Stage(j.stage)
    for _ in range(2):
        assert path in left_out(stage.apply())
        assert path in [change.path for change in stage.changes()]
    cli("diff")
    assert stage.apply().left == [] and jail.stages() == []


@pytest.mark.parametrize("confirm", [None, lambda changes: True])
def test_the_rest_waits_with_it_since_it_could_be_half_a_rename(ws, cli, confirm):
    with jail.Jail("dev", stage=True) as j:
        run(j, "mv old new")
        cli("diff")
        run(j, "echo more >> new")
    done = jail.Stage(j.stage).apply(confirm=confirm)
    assert (done.applied, left_out(done)) == ([], ["new"]) and (ws / "old").exists()


def test_after_a_patch_only_a_diff_lets_changes_in(ws, cli):
    with jail.Jail("dev", stage=True) as j:
        run(j, "echo shown > a")
        assert "+shown" in cli("diff", "--patch").stdout
    stage = jail.Stage(j.stage)
    assert left_out(stage.apply()) == ["a"]
    assert "+shown" in stage.diff() and stage.apply().left == [] and (ws / "a").exists()


def test_a_second_reader_does_not_take_a_closed_stage_for_open(ws, cli):
    stage = staged("echo 1 | tee a > b")
    with stage._reading():
        assert "+1" in cli("diff", "a").stdout
    assert stage.apply().left == [] and (ws / "b").exists()


def test_a_file_that_is_harmless_only_while_it_is_read_does_not_arrive(ws, monkeypatch):
    def with_a_decoy(*arguments):
        run(j, "echo harmless > a")
        content = real(*arguments)
        run(j, "echo hostile > a")
        return content

    with jail.Jail("dev", stage=True) as j, monkeypatch.context() as patched:
        run(j, "echo hostile > a")
        real = patch._content
        patched.setattr(patch, "_content", with_a_decoy)
        assert "+harmless" in jail.Stage(j.stage).diff()
    assert left_out(jail.Stage(j.stage).apply()) == ["a"] and "a" not in tree(ws)


def test_a_list_of_changes_is_no_look(ws, cli):
    with jail.Jail("dev", stage=True) as j:
        run(j, "echo first > a")
        assert jail.Stage(j.stage).changes() and cli("diff", "--stat").stdout
        run(j, "echo last > a")
    assert jail.Stage(j.stage).apply().left == [] and (ws / "a").read_text() == "last\n"


def test_a_closed_stage_can_be_read_in_part_and_applied_whole(ws):
    stage = staged("echo 1 | tee a > b")
    assert "+1" in stage.diff(["a"])
    on_host("touch mine")
    assert stage.apply().left == [] and (ws / "b").exists()


def test_a_commit_whose_content_cannot_be_shown_does_not_block_it(ws, cli):
    on_host("""git init -q up; cd up; git config uploadpack.allowFilter true
    for n in 1 2; do echo $n > f; git add f; git commit -qm $n; done""")
    with jail.Jail("dev", stage=True) as j:
        run(j, "git clone -q --filter=blob:none file://$PWD/up partial")
        assert "Cannot show" in cli("diff").stdout
    assert left_out(jail.Stage(j.stage).apply()) == [] and (ws / "partial/f").exists()


def test_what_comes_during_the_question_gets_its_own_reason(ws):
    def confirm(changes):
        run(j, "touch .vscode/later")
        return True

    on_host("mkdir .vscode")
    with jail.Jail("dev") as j:
        run(j, "touch .vscode/a")
        ((change, why),) = jail.stages()[0].apply([".vscode"], confirm=confirm).left
    assert change.path == ".vscode/later" and "since you were asked" in why
