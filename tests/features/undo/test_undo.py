"""Checkpoints, and going back to one."""

import json
import os

import pytest
from staging import on_host
from support import eventually, git, make_repository, sh, tree

import jail
from jail import places
from jail.features.checkpoints.storage import taking
from jail.features.checkpoints.storage.store import Store
from jail.features.undo import api


@pytest.fixture(autouse=True)
def project(home):
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    on_host("""mkdir -p src/deep build; seq 3 | tee src/a src/deep/b build/out
    ln -s src/a link; echo build > .gitignore; chmod 755 src/a; chmod 700 src/deep""")


def files(ws):
    return {path: entry for path, entry in tree(ws).items() if not path.startswith(".git/")}


def listed(cli):
    return json.loads(cli("checkpoints", "--json").stdout)


def stored(home):
    found = (home / ".local/state/jail/checkpoints").rglob("objects/*")
    return [path.read_bytes() for path in found]


WRECKS = [
    "rm -rf src link; echo x > README.md; mkdir -p new/deep; touch new/deep/f",
    "rm -r src; echo file > src; rm link; mkdir link; touch link/f",
    "rm -r src; ln -s /tmp src; chmod 0 README.md",
    "echo '*' > .gitignore; rm src/a",
    "rm .gitignore",
    "ln -s /usr/bin/env program; ln -s /usr system; ln -s build/out ignored",
    "chmod 777 src/deep",
    "echo x > src/a; chmod -R a-w src README.md; chmod a-w .",
    "touch \"$(printf 'a\\n\\033[2J\\377')\"",
]


@pytest.mark.parametrize("has_repository", [False, True])
@pytest.mark.parametrize("wreck", WRECKS)
def test_undo_brings_back_the_files_and_can_be_undone(ws, cli, wreck, has_repository):
    if has_repository:
        make_repository(ws)
    on_host("echo draft > notes")
    before = files(ws)
    sh(wreck, "agent", check=True)
    (ws / "README.md").chmod(0o600)
    after = files(ws)
    done = cli("undo", "--yes")
    assert (done.returncode, files(ws)) == (0, before), done.stderr
    assert "\033" not in done.stdout and jail.stages() == []
    assert cli("undo", "--yes").returncode == 0 and files(ws) == after


def test_a_directory_gets_its_latest_mode_back_with_one_of_its_files(ws, cli):
    sh("true", checkpoint=True)
    (ws / "src/deep").chmod(0o750)
    sh("rm -r src", checkpoint=True)
    assert cli("undo", "--yes", "src/deep/b").returncode == 0
    assert (ws / "src/deep").stat().st_mode & 0o777 == 0o750 and not (ws / "src/a").exists()


def test_it_shows_the_diff_and_asks(ws, cli):
    sh("echo x >> src/a", "dev", checkpoint=True)
    done = cli("undo")
    assert done.returncode != 0 and "-x" in done.stdout and jail.stages() == []
    assert (ws / "src/a").read_text().endswith("x\n")
    assert "discard" not in cli("audit", "show").stdout


def test_branches_stashes_the_index_and_a_merge_go_back(ws, cli):
    make_repository(ws)
    on_host("""git branch keep; git tag v1; echo s >> src/a; git stash -q
    echo staged >> src/a; git add src/a; echo more >> src/a""")

    def state():
        return git("status"), git("show-ref"), git("stash", "list"), git("diff", "--cached")

    before = state()
    sh(
        """git commit -qam a; git branch -D keep; git tag -d v1; git stash clear
        git switch -c x HEAD~; echo other >> src/a; git commit -qam b; git merge main""",
        "agent",
    )
    assert "unmerged" in git("status") and cli("undo", "--yes").returncode == 0
    now = state()
    kept = [line for line in now[1].splitlines(keepends=True) if "refs/jail/" not in line]
    assert (now[0], "".join(kept), *now[2:]) == before


def test_paths_and_earlier_checkpoints(ws, cli):
    sh("echo 1 > src/a; echo 1 > README.md", "agent")
    sh("echo 2 > src/a; echo 2 > README.md", "agent")
    latest, first = listed(cli)
    assert "echo 2" in latest["about"] and cli("undo", "--yes", "src").returncode == 0
    assert [(ws / name).read_text() for name in ("src/a", "README.md")] == ["1\n", "2\n"]
    assert cli("undo", "--yes", "--to", first["id"]).returncode == 0
    assert (ws / "README.md").read_text() == "TODO: write\n"
    for bad, said in (
        (("--to", "x"), "no checkpoint 'x'"),
        (("--to", first["id"], "no"), "nothing"),
    ):
        done = cli("undo", "--yes", *bad)
        assert done.returncode == 125 and said in done.stderr


def test_only_a_profile_that_asks_keeps_one(cli):
    sh("true", "dev")
    assert listed(cli) == [] and "--checkpoint" in cli("undo").stderr
    assert cli("run", "-p", "dev", "--checkpoint", "true").returncode == 0 and listed(cli)


def test_further_ones_are_kept_as_the_work_goes_on(ws, cli):
    with jail.Jail("agent") as j:
        j.run(["sh", "-c", "echo good > idea"])
        assert eventually(lambda: len(listed(cli)) == 2)
        j.run(["rm", "idea"])
    assert cli("undo", "--yes", "--to", listed(cli)[0]["id"]).returncode == 0
    assert (ws / "idea").read_text() == "good\n"


def test_no_hidden_or_ignored_file_is_kept_or_touched(ws, cli, home):
    on_host("echo canary | tee .env src/.env.local key.pem build/secret; ln .env twin")
    sh("rm README.md", "agent", hide=["*.pem"])
    on_host("echo canary | tee src/.env late.pem build/more")
    assert cli("undo", "--yes").returncode == 0 and (ws / "README.md").exists()
    assert all(
        (ws / name).exists() for name in (".env", "src/.env", "late.pem", "build/more", "twin")
    )
    assert not any(b"canary" in content for content in stored(home))


def test_a_large_file_is_named_once_and_left_alone(ws, cli):
    on_host("truncate -s 40M large")
    assert "large" in sh("true", "agent").warnings[0] and sh("rm link", "agent").warnings == []
    assert "large was too large" in cli("undo", "--yes").stderr and (ws / "large").exists()


def test_checkpoints_share_content_and_go_with_prune(ws, cli, home):
    (ws / "data").write_bytes(data := os.urandom(5000))
    for number in range(3):
        sh(f"cp data copy{number}", "agent")
    assert len(listed(cli)) == 3 and stored(home).count(data) == 1
    assert "checkpoints" not in cli("prune", "--yes").stdout
    assert cli("prune", "--older-than", "0", "--yes").returncode == 0
    assert listed(cli) == [] and stored(home) == []


def test_pruning_old_ones_leaves_the_rest_whole(ws, cli, home):
    from jail.features.checkpoints.storage.store import Store

    sh("echo two > README.md", "agent")
    sh("rm -r src README.md", "agent")
    store = Store(str(home / ".local/state/jail"), str(ws))
    store.remove_older(next(store.checkpoints()).time)
    assert b"TODO: write\n" not in stored(home) and cli("undo", "--yes").returncode == 0
    assert (ws / "README.md").read_text() == "two\n" and (ws / "src/deep/b").exists()


def test_damaged_content_is_refused(ws, cli, home):
    sh("rm README.md", "agent")
    for path in (home / ".local/state/jail/checkpoints").rglob("objects/*"):
        if path.read_bytes() == b"TODO: write\n":
            path.write_bytes(b"")
    assert "is damaged" in cli("undo", "--yes").stderr and not (ws / "README.md").exists()


def test_an_open_jail_keeps_a_new_one_after_an_undo(ws, cli):
    with jail.Jail("agent") as j:
        for name in ("one", "two"):
            j.run(["touch", name])
            assert cli("undo", "--yes").returncode == 0
    assert not (ws / "one").exists() and not (ws / "two").exists()


def test_if_an_idle_jail_came_between_undo_says_how_to_undo_the_undo(ws, cli):
    with jail.Jail("agent") as j:
        j.run(["touch", "one"])
        cli("undo", "--yes")
        j.run(["true"])
    command = cli("undo", "--yes").stdout.splitlines()[-1].split("`")[1].split()
    assert cli(*command[1:], "--yes").returncode == 0 and (ws / "one").exists()


def test_one_file_after_another(ws, cli):
    sh("rm README.md src/a", "agent")
    assert [cli("undo", "--yes", path).returncode for path in ("README.md", "src/a", "")] == [
        0,
        0,
        125,
    ]
    assert (ws / "README.md").exists() and (ws / "src/a").exists()


def test_checkpoints_follow_a_moved_project_and_never_go_to_its_successor(ws, cli, tmp_path):
    make_repository(ws)
    sh("git rm -q README.md; git commit -qm gone; mkdir .vscode; touch .vscode/x", "agent")
    ws.rename(moved := tmp_path / "moved")
    ws.mkdir()
    assert "no checkpoint" in cli("undo", "--yes", "-w", ws).stderr and jail.stages(ws) == []
    assert cli("undo", "--yes", "-w", moved).returncode == 0
    assert git("log", "--format=%s", cwd=moved) == "first\n" and (moved / "README.md").exists()


def test_a_repository_that_an_apply_brought_stays_whole(ws, cli):
    make_repository(ws)
    jail.Stage(sh("git clone -q --no-hardlinks . clone; touch new", stage=True).stage).apply()
    assert cli("undo", "--yes").returncode == 0 and not (ws / "new").exists()
    assert git("status", "--short", cwd="clone") == ""


@pytest.mark.parametrize(
    "wreck", ["chmod 777 .", "echo x > src/deep/b; touch src/deep/new; chmod 0 src/deep src"]
)
def test_directories_get_their_modes_back_though_a_command_closed_them(ws, cli, wreck):
    before = files(ws), ws.stat().st_mode
    sh(wreck, checkpoint=True)
    assert cli("undo", "--yes").returncode == 0 and (files(ws), ws.stat().st_mode) == before


def test_a_closed_directory_that_apply_made_goes_again(ws, cli):
    jail.Stage(sh("mkdir z; echo z > z/f; chmod 0 z", stage=True).stage).apply()
    assert cli("undo", input="n\n").returncode != 0 and (ws / "z").stat().st_mode & 0o777 == 0
    assert cli("undo", "--yes").returncode == 0 and not (ws / "z").exists()


def test_what_the_user_had_closed_is_not_taken_for_new(ws, cli):
    make_repository(ws)
    on_host("echo mine > src/deep/untracked; chmod 311 src/deep")
    sh("touch new", checkpoint=True)
    assert cli("undo", "--yes").returncode == 0 and not (ws / "new").exists()
    assert (ws / "src/deep/untracked").exists() and (
        ws / "src/deep"
    ).stat().st_mode & 0o777 == 0o311


def undone(cli):
    done = cli("undo", "--yes")
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("script", ["git push -q r.git HEAD:x", "rm -rf r.git"])
def test_a_bare_repository_keeps_its_empty_directories(ws, cli, script):
    make_repository(ws)
    on_host("git clone -q --bare . r.git; git -C r.git gc -q")
    before = git("--git-dir=r.git", "log", "--all", "--decorate")
    sh(script, checkpoint=True)
    assert "nothing has changed" not in undone(cli).stdout
    assert git("--git-dir=r.git", "log", "--all", "--decorate") == before


def test_and_its_objects_though_they_were_too_large_to_save(ws, cli, monkeypatch):
    monkeypatch.setattr(taking, "LARGEST_FILE", 50_000)
    make_repository(ws)
    on_host("""head -c 60000 /dev/urandom > big; git add big; git commit -qm big
    git clone -q --bare --no-local . r.git; git commit -q --allow-empty -m more""")
    sh("git push -q r.git HEAD:x; git -C r.git gc -q", checkpoint=True, check=True)
    cli("undo", "--yes")
    assert git("--git-dir=r.git", "log", "--all", "-1", "--format=%s", "--stat").startswith("big")


def test_a_new_bare_repository_stays(ws, cli):
    make_repository(ws)
    sh("touch new", checkpoint=True)
    git("clone", "-q", "--bare", ".", "backup.git")
    assert "backup.git stays" in undone(cli).stderr and not (ws / "new").exists()
    assert git("--git-dir=backup.git", "rev-parse", "HEAD") == git("rev-parse", "HEAD")


def test_so_does_a_clone_that_came_with_a_held_directory(ws, cli):
    make_repository(ws)
    sh("git clone -q --no-local . .zed/x; touch .zed/new", check=True)
    cli("apply", "--yes", ".zed")
    undone(cli)
    assert git("--git-dir=.git", "status", "-s", cwd=ws / ".zed/x") == ""
    assert not (ws / ".zed/new").exists()


@pytest.mark.parametrize("script", ["touch empty/x", "rmdir empty"])
def test_an_empty_directory_is_as_it_was(ws, cli, script):
    make_repository(ws)
    (ws / "empty").mkdir(0o700)
    before = files(ws)
    sh(script, "agent", check=True)
    undone(cli)
    assert files(ws) == before and (ws / "empty").stat().st_mode & 0o777 == 0o700


def test_the_only_copy_of_what_was_not_saved_stays(ws, cli):
    on_host("echo precious > build/out; sleep 0.05")
    script = "mv build/out moved; mv src/a renamed; mv src/deep/b edited; echo x >> edited"
    sh(f"{script}; echo x > dated; touch -d 2001-01-01 dated", checkpoint=True, check=True)
    assert "moved stays" in undone(cli).stderr and (ws / "moved").read_text() == "precious\n"
    assert not any((ws / name).exists() for name in ("renamed", "edited", "dated"))


DEEP = "p=$(printf '{}/%.0s' $(seq {})); mkdir -p $p; echo x > ${{p}}leaf"


@pytest.mark.parametrize("deep", [DEEP.format("d", 250), DEEP.format("d" * 200, 18)], ids=len)
def test_what_lies_too_deep_is_named_and_stops_nothing_else(ws, cli, deep):
    on_host(deep)
    (warning,) = sh("rm -r d* src/a", checkpoint=True).warnings
    done = cli("undo", "--yes")
    assert "cannot bring back d" in warning and "too deep to keep" in done.stderr
    assert done.returncode == 1 and (ws / "src/a").exists()
    sh(f"rm -r d* src/a; {deep}", checkpoint=True)
    done = cli("undo", "--yes")
    assert "too deep" in done.stderr and done.returncode == 1 and (ws / "src/a").exists()


@pytest.mark.parametrize(
    "wreck", ["chmod 777 .", "chmod 0 src/deep", "mkdir -p n/m; touch n/m/f; chmod 0 n/m n"]
)
def test_a_second_undo_brings_the_commands_modes_back(ws, cli, wreck):
    def modes():
        return {path: path.stat().st_mode for path in (ws, ws / "src/deep", *ws.glob("n"))}

    before = modes()
    sh(wreck, checkpoint=True)
    after = modes()
    assert undone(cli) and modes() == before
    assert undone(cli) and modes() == after
    assert undone(cli) and modes() == before


def test_a_moved_directory_that_was_not_saved_stays_whole(ws, cli):
    on_host(
        "touch src/empty build/empty; ln build/out build/same; ln -s out build/link; sleep 0.05"
    )
    saved, unsaved = tree(ws / "src"), tree(ws / "build")
    sh("mv build old; mv src lib", checkpoint=True, check=True)
    assert "stays" not in cli("undo", "src", input="n\n").stderr
    assert undone(cli).stderr.count("stays") == 1 and not (ws / "lib").exists()
    assert (tree(ws / "src"), tree(ws / "old")) == (saved, unsaved)


@pytest.mark.parametrize(
    "script", ["mv build link", "git clone -q . link", "mkdir link; touch link/.env"]
)
def test_what_stays_does_not_make_way_for_a_file(ws, cli, script):
    make_repository(ws)
    on_host("sleep 0.05")
    sh(f"rm link src/a; {script}", checkpoint=True, check=True)
    before, done = tree(ws / "link"), cli("undo", "--yes")
    assert done.returncode == 1 and "link cannot come back" in done.stderr
    assert tree(ws / "link") == before and (ws / "src/a").exists()


@pytest.mark.parametrize("script", ["mkdir -p new/empty", "mv logs x", "touch logs/new.py"])
def test_directories_with_no_saved_file_are_as_they_were(ws, cli, script):
    on_host("mkdir -p logs/empty logs/a; touch logs/a/build; sleep 0.05")
    before = files(ws)
    sh(script, checkpoint=True, check=True)
    undone(cli)
    on_host("test ! -e x || { mv x/a/build logs/a; rmdir x/a x; }")  # It is ignored.
    assert files(ws) == before


def test_a_directory_inherits_the_set_gid_bit(ws, cli):
    on_host("chmod g+s . src src/deep")
    sh("rm -r src", checkpoint=True, check=True)
    undone(cli)
    assert (ws / "src/deep").stat().st_mode & 0o7777 == 0o2700


@pytest.mark.parametrize(
    "before",
    [
        "seq 9 > x.local; ln x.local y.local",
        "ln -s src x.local",
        "cp src/a x.local",
        "seq 9 > x.local",
    ],
    ids=["hard link", "symlink", "copy of a saved one", "plain"],
)
def test_any_unsaved_file_that_was_renamed_stays(ws, cli, before):
    on_host(f"echo '*.local' >> .gitignore; {before}; sleep 0.05")
    script = "mv y.local too; mv x.local moved; test -L moved || echo x >> moved; ln src/a more"
    sh(script, checkpoint=True)
    assert "moved stays" in undone(cli).stderr
    assert os.path.lexists(ws / "moved") and not (ws / "more").exists()


@pytest.mark.parametrize("top", ["build", "build/deep/er"])
def test_a_repository_in_an_ignored_directory_goes_back_whole(ws, cli, top):
    make_repository(ws)
    on_host(f"git init -q {top}; cd {top}; mkdir empty; echo 1 > v; git add .; git commit -qm v")
    before = {path: entry for path, entry in files(ws).items() if ".git/" not in path}
    sh(f"cd {top}; echo 2 > v; echo n > new; git add .; git commit -qm j", checkpoint=True)
    assert "stays" not in undone(cli).stderr and git("status", "--short", cwd=top) == ""
    assert {path: entry for path, entry in files(ws).items() if ".git/" not in path} == before


def test_the_users_empty_directory_for_hooks_stays(ws, cli):
    make_repository(ws)
    on_host("mkdir hooks; git config core.hooksPath hooks")
    sh("echo x > README.md", checkpoint=True)
    undone(cli)
    assert (ws / "hooks").is_dir()


def test_a_new_hard_link_to_an_unsaved_file_goes(ws, cli):
    on_host("sleep 0.05")
    sh("ln build/out new; cp -al build dist", checkpoint=True, check=True)
    undone(cli)
    assert not (ws / "new").exists() and not (ws / "dist").exists() and (ws / "build/out").exists()


@pytest.mark.parametrize("has_a_run", [False, True])
def test_going_back_to_before_an_apply_reverts_what_came_later_too(ws, cli, has_a_run):
    make_repository(ws)
    before, head = files(ws), git("rev-parse", "HEAD")
    script = "echo 1 | tee README.md src/a new; mkdir d; touch d/f; git add -A; git commit -qm x"
    sh(script, stage=True, check=True)
    for paths in (["README.md"], ["new"], []):
        assert cli("apply", "--yes", *paths).returncode == 0
    if has_a_run:
        sh("echo 2 | tee README.md src/deep/b d/g", checkpoint=True, check=True)
    after = files(ws)
    assert cli("undo", "--yes", "--to", listed(cli)[-1]["id"]).returncode == 0
    assert (files(ws), git("rev-parse", "HEAD")) == (before, head)
    assert cli("undo", "--yes").returncode == 0 and files(ws) == after


def test_a_new_file_that_the_command_had_git_ignore_is_reported(ws, cli):
    make_repository(ws)
    before = files(ws)
    sh("touch new.log; echo '*.log' >> .gitignore", checkpoint=True, check=True)
    done = cli("undo", "--yes")
    assert done.returncode == 1 and "such as new.log" in done.stderr
    assert cli(*done.stderr.split("`")[1].split()[1:], "--yes").returncode == 0
    assert files(ws) == before


def test_its_hint_keeps_to_the_paths_that_were_given(ws, cli):
    make_repository(ws)
    sh("touch a.log src/new; echo '*.log' >> .gitignore; rm src/a", checkpoint=True, check=True)
    hint = cli("undo", "--yes", ".gitignore", "src").stderr
    assert "such as" not in hint and (ws / "a.log").exists()
    sh("touch src/b.log; echo '*.log' >> .gitignore; rm README.md", checkpoint=True, check=True)
    hint = cli("undo", "--yes", ".gitignore", "src").stderr
    assert cli(*hint.split("`")[1].split()[1:], "--yes").returncode == 0
    assert not (ws / "src/b.log").exists() and not (ws / "README.md").exists()


def test_going_back_reverts_the_ignored_files_of_a_later_apply(ws, cli):
    make_repository(ws)
    before = files(ws)
    sh("echo 1 > passing; mkdir made; touch made/a", checkpoint=True, check=True)
    sh("rm passing; echo 1 | tee build/out build/new made/b", stage=True, check=True)
    assert cli("apply", "--yes").returncode == 0
    assert back_to_the_first(cli).returncode == 0
    assert files(ws) == before


def back_to_the_first(cli):
    return cli("undo", "--yes", "--to", listed(cli)[-1]["id"])


def applied(script):
    assert jail.Stage(sh(script, stage=True, check=True).stage).apply().left == []


@pytest.mark.parametrize("wreck", ["rm notes", "echo wrecked > notes"])
@pytest.mark.parametrize("then", ["touch other", "echo more >> notes"])
def test_going_back_does_not_repeat_damage_that_an_undo_has_mended(ws, cli, wreck, then):
    (ws / "notes").write_text("mine")
    sh("touch new", checkpoint=True, hide=["notes"], check=True)
    sh(wreck, checkpoint=True, check=True)
    before_the_wreck = next(each["id"] for each in listed(cli) if each["occasion"] == "jail")
    applied(then)
    assert cli("undo", "--yes", "--to", before_the_wreck).returncode == 0
    assert back_to_the_first(cli).returncode == 0 and (ws / "notes").read_text() == "mine"


@pytest.mark.parametrize(("undos", "wanted"), [(1, "mine"), (2, "1\n2\n3\n")])
def test_going_back_reverts_only_an_apply_that_still_stands(ws, cli, undos, wanted):
    sh("touch new", checkpoint=True, check=True)
    applied("echo applied > build/out")
    assert [cli("undo", "--yes").returncode for _ in range(undos)] == [0] * undos
    (ws / "build/out").write_text("mine")
    assert back_to_the_first(cli).returncode == 0 and (ws / "build/out").read_text() == wanted


def test_no_ignored_file_comes_back_in_place_of_a_saved_one(ws, cli):
    on_host("echo '*.log' >> .gitignore; echo saved > out")
    sh("rm out; mkdir out; touch out/a.log", checkpoint=True, check=True)
    applied("rm -r out; echo saved > out")
    assert back_to_the_first(cli).returncode == 0 and (ws / "out").read_text() == "saved\n"


@pytest.mark.parametrize("making", ["echo saved > out", "ln -s src out"])
def test_a_saved_file_replaces_an_applied_directory_of_ignored_ones(ws, cli, making):
    on_host(f"echo '*.log' >> .gitignore; {making}")
    before = files(ws)
    sh("touch new", checkpoint=True, check=True)
    applied("rm out; mkdir out; touch out/a out/a.log")
    assert back_to_the_first(cli).returncode == 0 and files(ws) == before


def test_a_link_from_before_an_apply_beats_a_later_applys_ignored_file(ws, cli):
    on_host("echo '*.log' >> .gitignore; ln -s src out")
    applied("rm out; mkdir out; touch out/a")
    on_host("touch out/a.log")
    sh("touch new", checkpoint=True, check=True)
    applied("rm -r out; ln -s src out")
    assert back_to_the_first(cli).returncode == 0 and (ws / "out").is_symlink()


def test_new_directories_stay_gone_while_an_ignored_file_comes_back(ws, cli):
    on_host("printf '*.log\\nout/*\\n' >> .gitignore")
    before = files(ws).keys()
    sh("mkdir docs out; touch docs/a b.log", checkpoint=True, check=True)
    applied("rm -r docs out b.log; ln -s src docs")
    assert back_to_the_first(cli).returncode == 0 and files(ws).keys() == {*before, "b.log"}


def test_an_interrupted_undo_has_not_taken_an_apply_back(ws, cli, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    before = files(ws)
    sh("touch new", checkpoint=True, check=True)
    applied("echo applied > build/out")
    store = Store(os.path.realpath(places.state_dir()), str(ws))
    monkeypatch.setattr(jail.Stage, "_apply", interrupted)
    undo = api.Undo(store, [api.find(store, None, [])], [])
    with undo.plan(), pytest.raises(KeyboardInterrupt):
        undo.run(lambda _: True)
    assert back_to_the_first(cli).returncode == 0 and files(ws) == before


def test_an_ignored_directory_comes_back_with_its_mode_by_the_rules_above(ws, cli):
    on_host("cd ..; git init -q; echo out/ > .gitignore")
    sh("mkdir -m 700 out; touch out/a", checkpoint=True, check=True)
    applied("rm -r out")
    assert back_to_the_first(cli).returncode == 0
    assert (ws / "out/a").exists() and (ws / "out").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("script", ["mv a.log b.log", "echo 2 > a.log", "rm a.log", "touch logs/a"])
@pytest.mark.parametrize("is_repository", [False, True])
def test_going_back_reverts_an_apply_to_ignored_files_of_any_age(ws, cli, script, is_repository):
    on_host("mkdir logs; printf '*.log\\nlogs\\n' >> .gitignore")
    if is_repository:
        make_repository(ws)
    sh("echo 1 | tee a.log > new", checkpoint=True, check=True)
    wanted = {path: each for path, each in files(ws).items() if path != "new"}
    applied(f"{script}; rm new")
    assert back_to_the_first(cli).returncode == 0
    assert files(ws) == wanted and (ws / "logs").is_dir()


@pytest.mark.parametrize(("wreck", "status"), [("rm big", 1), (": > big", 0)])
def test_a_later_apply_does_not_hush_a_file_that_was_too_large(ws, cli, monkeypatch, wreck, status):
    monkeypatch.setattr(taking, "LARGEST_FILE", 1000)
    (ws / "big").write_bytes(b"x" * 2000)
    sh(wreck, checkpoint=True, check=True)
    applied("echo small >> big")
    done = back_to_the_first(cli)
    assert "big was too large" in done.stderr and done.returncode == status


def test_going_back_twice_changes_nothing_more(ws, cli):
    make_repository(ws)
    script = "rm src/a; mkdir src/a pkg; touch src/a/f pkg/f; echo x >> .gitignore"
    sh(script, stage=True, check=True)
    assert cli("apply", "--yes").returncode == 0
    on_host("touch src/a/mine pkg/mine")
    sh("echo 1 > src/a/mine", checkpoint=True, check=True)
    back = ("undo", "--yes", "--to", listed(cli)[-1]["id"])
    assert cli(*back).returncode == 0 and (ws / "pkg/mine").exists()
    once = files(ws)
    assert cli(*back).returncode == 0 and files(ws) == once


@pytest.mark.parametrize("moved", ["build/out moved", "build moved"])
@pytest.mark.parametrize("script", ["sed -i s/1/x/ $(find moved -type f)", "rm -r moved"])
@pytest.mark.parametrize("undos", [0, 1])
def test_a_moved_unsaved_file_outlasts_a_later_apply(ws, cli, moved, script, undos):
    on_host("sleep 0.05")
    sh(f"mv {moved}; mv src/a saved", checkpoint=True, check=True)
    wanted = {path: each for path, each in files(ws).items() if path.startswith("moved")}
    applied(f"{script}; echo x >> saved")
    assert all(undone(cli) for _ in range(undos))
    done = back_to_the_first(cli)
    assert done.returncode == 0 and "moved stays" in done.stderr
    assert wanted.items() <= files(ws).items() and not (ws / "saved").exists()


def test_a_new_hard_link_goes_though_an_apply_has_rewritten_it(ws, cli):
    on_host("sleep 0.05")
    before = files(ws)
    sh("ln build/out new", checkpoint=True, check=True)
    applied("echo x > new")
    assert back_to_the_first(cli).returncode == 0 and files(ws) == before


def test_an_undo_takes_back_what_was_already_as_before_the_apply(ws, cli):
    sh("touch new", checkpoint=True, check=True)
    applied("touch other build/new")
    (ws / "build/new").unlink()
    undone(cli)
    (ws / "build/new").write_text("mine")
    assert back_to_the_first(cli).returncode == 0 and (ws / "build/new").read_text() == "mine"


@pytest.mark.parametrize("rules", [".gitignore", "src/.gitignore"])
@pytest.mark.parametrize("script", ["rm -r src", "rm -r src; ln -s build src"])
def test_a_file_comes_back_if_git_ignored_it_at_the_apply(ws, cli, rules, script):
    on_host(f"echo '*.log' >> {rules}")
    sh("touch src/new; echo 1 > src/a.log", checkpoint=True, check=True)
    wanted = {path: each for path, each in files(ws).items() if path != "src/new"}
    applied(script)
    assert back_to_the_first(cli).returncode == 0 and files(ws) == wanted


def test_going_back_reverts_a_later_apply_to_hooks_and_settings(ws, cli):
    make_repository(ws)
    on_host("echo true > .git/hooks/pre-push; chmod +x .git/hooks/pre-push")
    sh("touch new", checkpoint=True, check=True)
    sh("echo false > .git/hooks/pre-push; git config alias.x status", stage=True, check=True)
    assert cli("apply", "--yes", ".git/hooks/pre-push", ".git/config").returncode == 0
    assert "alias" in (ws / ".git/config").read_text()
    assert back_to_the_first(cli).returncode == 0
    assert (ws / ".git/hooks/pre-push").read_text() == "true\n"
    assert "alias" not in (ws / ".git/config").read_text()


def test_pruning_keeps_what_a_later_undo_needs(ws, cli):
    sh("touch old", checkpoint=True, check=True)
    sh("touch new", checkpoint=True, check=True)
    applied("echo x > build/out")
    undone(cli)
    store = Store(os.path.realpath(places.state_dir()), str(ws))
    store.remove_older(list(store.checkpoints())[-2].time)
    assert back_to_the_first(cli).returncode == 0
    assert (ws / "old").exists() and not (ws / "new").exists()


def test_a_moved_unsaved_file_stays_though_another_has_its_inode_now(ws, cli):
    on_host("sleep 0.05")
    sh("mv build/out moved", checkpoint=True, check=True)
    applied("sed -i s/1/x/ moved")
    on_host("cd build; touch $(seq 300)")  # On ext4, one of these takes the number.
    assert back_to_the_first(cli).returncode == 0 and (ws / "moved").read_text() == "1\n2\n3\n"


def test_a_new_tracked_file_stays_gone_though_a_rule_matches_it(ws, cli):
    make_repository(ws)
    sh("touch src/build; git add -f src/build; git commit -qm x", checkpoint=True, check=True)
    applied("rm src/build")
    assert back_to_the_first(cli).returncode == 0 and not (ws / "src/build").exists()


@pytest.mark.parametrize("is_new", [False, True])
def test_a_worktree_that_an_apply_deleted_is_whole_again_or_gone(ws, cli, is_new):
    make_repository(ws)
    if not is_new:
        sh("git worktree add -q wt", check=True)
    sh("git worktree add -q wt" if is_new else "touch new", checkpoint=True, check=True)
    applied("rm -rf wt")
    assert not (ws / "wt").exists()
    done = back_to_the_first(cli)
    assert done.returncode == 0 and (ws / "wt").exists() != is_new, done.stderr
    assert is_new or git("status", "--short", "--branch", cwd="wt") == "## wt\n"


def test_undo_does_not_say_that_a_file_stays_which_is_gone(ws, cli):
    on_host("sleep 0.05")
    sh("mv build/out moved; touch new", checkpoint=True, check=True)
    applied("echo x >> moved")
    undone(cli)
    (ws / "moved").rename(ws / "build/out")
    assert "stays" not in back_to_the_first(cli).stderr and not (ws / "new").exists()


def test_going_back_passes_over_a_closed_directory_of_an_undone_apply(ws, cli):
    sh("touch new", checkpoint=True, check=True)
    applied("echo x > build/out")
    undone(cli)
    (ws / "build").chmod(0)
    done = back_to_the_first(cli)
    (ws / "build").chmod(0o755)
    assert done.returncode == 0 and not (ws / "new").exists(), done.stderr


def test_the_settings_that_crossed_go_back_and_no_password_is_saved(cli, ws, home):
    make_repository(ws)
    git("remote", "add", "origin", url := "https://ada:canary@example.com/a")
    git("config", "pull.rebase", "true")
    before = git("config", "--local", "--list")
    script = "git config user.email bot@example.com; git config pull.rebase false"
    sh(f"{script}; git remote add other https://example.com/b", checkpoint=True, check=True)
    assert git("config", "--local", "user.email") == "bot@example.com\n"
    assert "user.email: is unset" in cli("undo", "--yes").stdout
    assert git("config", "--local", "--list") == before and url in before
    assert not any(b"canary" in content for content in stored(home))


def test_a_remote_whose_login_was_not_saved_is_named(cli, ws):
    make_repository(ws)
    git("remote", "add", "origin", "https://ada:canary@example.com/a")
    sh("git remote remove origin", write=[".git/config"], checkpoint=True, check=True)
    done = cli("undo", "--yes")
    assert done.returncode == 1 and "remote.origin.url" in done.stderr


def test_the_users_own_later_settings_stay(cli, ws):
    make_repository(ws)
    script = "git remote add other https://example.com/b; git config pull.ff only"
    sh(script, checkpoint=True, check=True)
    on_host("""git config user.name Grace; git remote add origin https://ada@example.com/a
    git remote set-url other https://example.com/mine""")
    before = git("config", "--local", "--list")
    cli("undo", "--yes")
    assert git("config", "--local", "--list") == before.replace("pull.ff=only\n", "") != before
    cli("undo", "--yes")
    assert git("config", "pull.ff") == "only\n"


def test_undoing_an_apply_or_an_undo_leaves_the_users_other_work_in_git(ws, cli):
    make_repository(ws)
    git("branch", "old")
    sh("echo jail > src/a; git commit -qam jail; git tag theirs", stage=True, check=True)
    cli("apply", "--yes")
    for name, history in (("one", ["first"]), ("two", ["jail", "first"])):
        on_host(f"""git tag {name}; touch {name}; git add {name}
        git branch -f old $(git commit-tree -p old -m {name} old^{{tree}})""")
        assert cli("undo", "--yes").returncode == 0
        assert git("log", "--format=%s").split() == history
        assert git("log", "-1", "--format=%s", "old") == f"{name}\n"
    assert git("tag").split() == ["one", "theirs", "two"]
    assert git("status", "--short") == "A  one\nA  two\n"


@pytest.mark.parametrize(
    ("applied", "then"),
    [
        ("git switch -qc new; git commit -qm new --allow-empty; git switch -q main", "switch new"),
        ("git merge -q --no-ff --no-commit other", "commit -qm merged"),
        ("echo 2 > src/a; git commit -qam jail", "switch -c mine"),
    ],
)
def test_head_and_the_index_go_back_together_once_the_user_has_moved_on(ws, cli, applied, then):
    make_repository(ws)
    on_host("git switch -qc other; touch o; git add o; git commit -qm other; git switch -q main")
    sh(applied, stage=True, check=True)
    cli("apply", "--yes")
    on_host(f"git {then}; git tag mine-too")
    assert cli("undo", "--yes").returncode == 0
    assert git("status", "-sb") == "## main\n" and git("log", "--format=%s") == "first\n"
    assert git("tag") == "mine-too\n"


def test_a_prune_leaves_the_checkpoints_of_an_open_jail(ws, cli):
    with jail.Jail("dev", checkpoint=True) as box:
        box.run(["rm", "src/a"], check=True)
        assert cli("prune", "--older-than", "0", "--yes").returncode == 0
    assert cli("undo", "--yes").returncode == 0 and (ws / "src/a").exists()
    assert cli("prune", "--older-than", "0", "--yes").returncode == 0 and listed(cli) == []


@pytest.mark.parametrize("is_only_copy", [False, True])
def test_a_renamed_remote_with_a_login_goes_unless_it_has_the_only_copy(ws, cli, is_only_copy):
    make_repository(ws)
    git("remote", "add", "origin", url := "https://ada:canary@example.com/a")
    sh("git remote rename origin up", checkpoint=True, check=True)
    if is_only_copy:
        git("remote", "remove", "origin")
    cli("undo", "--yes")
    assert git("remote").split() == [name := "up" if is_only_copy else "origin"]
    assert git("remote", "get-url", name) == f"{url}\n"
