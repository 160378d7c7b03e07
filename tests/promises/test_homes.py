"""A home that lasts."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import OTHER_HOST, PYTHON, git, make_repository, sh, tree

import jail
from jail.owner.owner import Owner
from jail.policy import options
from jail.tools.verify import exposure


def stored(home, name):
    return home / ".local/state/jail/homes" / name


def listed(cli):
    return {row["name"]: row for row in json.loads(cli("homes", "--json").stdout)}


def test_a_home_lasts_and_only_its_own_jails_see_it(home):
    assert sh("echo token > ~/login", home="one").exit_code == 0
    assert sh("cat ~/login", home="one").stdout == "token\n"
    on_host = stored(home, "one") / "files/login"
    assert on_host.read_text() == "token\n"
    for other in ("two", "project", "private", None):
        result = sh(f"cat ~/login {on_host}", home=other, read=[home / ".local"])
        assert result.exit_code == 1 and not result.stdout
    with pytest.raises(jail.ProfileError, match="own state"):
        sh("true", read=[on_host])


def test_no_program_in_a_home_runs_on_the_host(home, tmp_path, monkeypatch):
    mark = tmp_path / "ran"
    sh(f"printf '#!/bin/sh\\necho > {mark}' > ~/bwrap; chmod +x ~/bwrap", home="one")
    monkeypatch.setenv("PATH", f"{stored(home, 'one')}/files:{os.environ['PATH']}")
    assert sh("true").exit_code == 0 and not mark.exists()


def test_a_compilers_cache_lasts(ws):
    (ws / "module.py").write_text("x = 1\n")
    script = f"PYTHONPYCACHEPREFIX=~/.cache/python {PYTHON} -Svc 'import module' 2>&1 | grep module"
    assert "created" in sh(script, home="project").stdout
    again = sh(script, home="project").stdout
    assert "matches" in again and "created" not in again
    assert "created" in sh(script).stdout


@pytest.mark.parametrize(
    "plant",
    [
        "ln -s {target} ~/tools",
        "echo planted > ~/tools",
        "mkfifo ~/tools",
        "mkdir ~/tools; echo planted > ~/tools/data",
        "mkdir ~/tools; ln -s {target}/new ~/tools/data",
        "mkdir -p ~/tools/data/deep; chmod 0 ~/tools/data ~/tools ~",
    ],
)
def test_what_is_planted_at_a_link_is_moved_aside(plant, home, ws):
    (home / "tools").mkdir()
    (home / "tools/data").write_text("granted")
    assert sh(plant.format(target=ws), home="one").exit_code == 0
    before = tree(ws)
    result = sh("cat ~/tools/data; stat -c ' %a' ~", home="one", read=["~/tools/data"])
    assert result.stdout == "granted 700\n" and tree(ws) == before
    assert any(".aside-" in warning for warning in result.warnings)


def test_what_is_planted_at_a_mount_point_is_moved_aside(cli, ws):
    """The caller's own home is /home/jail here, so its grants are mounted inside the jail's."""
    (ws / "data").write_text("granted")
    under = [*OTHER_HOST, "--tmpfs", "/home", "--setenv", "HOME", "/home/jail"]
    under += ["--setenv", "XDG_STATE_HOME", ws.parent / "state"]
    under += ["--bind", ws, "/home/jail/tools", "--bind", ws / "data", "/home/jail/file"]
    run = ["run", "-p", "dev", "--home", "one"]
    plant = f"ln -s {ws} ~/tools; ln -s {ws}/new ~/file"
    assert cli(*run, "sh", "-c", plant, under=under).returncode == 0
    before = tree(ws)
    grants = ["--read", "~/tools", "--read", "~/file"]
    done = cli(*run, *grants, "sh", "-c", "cat ~/tools/data ~/file", under=under)
    assert done.stdout == "grantedgranted" and done.stderr.count(".aside-") == 2, done.stderr
    assert tree(ws) == before


def test_an_earlier_grants_link_goes(home):
    (home / "notes").write_text("granted")
    assert sh("cat ~/notes", home="one", read=["~/notes"]).stdout == "granted"
    result = sh("echo own > ~/notes; cat ~/notes", home="one")
    assert result.stdout == "own\n" and not result.warnings


def test_a_planted_git_config_overrides_nothing(home, ws):
    (home / ".gitconfig").write_text("[user]\nname = Real\nemail = real@example.com\n")
    make_repository(ws)
    forge = "git config --global user.name Forged; git config user.name"
    files = "~/.gitconfig ~/.config/git/config"
    plant = f"for f in {files}; do cp --remove-destination /tmp/.gitconfig $f; done"
    assert sh(f"{forge}; {plant}", home="one").stdout == "Forged\n"
    assert sh("git commit -qm next --allow-empty", home="one").exit_code == 0
    assert git("log", "-1", "--format=%an") == "Real\n"


def test_jails_share_a_home_and_move_nothing_under_each_other(home, cli):
    (home / "notes").write_text("granted")
    with jail.Jail("dev", home="one") as first:
        first.write_file("~/notes", "in use")
        second = sh("cat ~/notes", home="one", read=["~/notes"])
        assert second.stdout == "in use" and "~/notes" in second.warnings[0]
        assert listed(cli)["one"]["in_use"]
        assert "in use" in cli("homes", "remove", "one").stderr
    assert not listed(cli)["one"]["in_use"]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: sh(f"touch ~/{n}", home="new"), range(4)))
    assert not any(result.warnings for result in results)
    assert sh("ls ~", home="new").stdout.split() == list("0123")


def test_pools_named_jails_and_stages_have_it(cli, ws):
    with jail.Pool("dev", size=2, home="project") as pool:
        for _ in range(2):
            pool.run(["sh", "-c", "echo pool >> ~/log"])
    jail.Stage(sh("echo stage >> ~/log; touch new", home="project", stage=True).stage).discard()
    assert cli("start", "-p", "dev", "--home", "project", "--name", "work").returncode == 0
    try:
        assert cli("exec", "work", "cat", "/home/jail/log").stdout == "pool\npool\nstage\n"
        assert "in use" in cli("homes", "remove", "project").stderr
    finally:
        cli("stop", "work")
    assert cli("homes", "remove", "project").returncode == 0 and not listed(cli)


def test_under_an_allowlist_nothing_in_it_runs():
    assert sh("cp /bin/true ~/true; ~/true", home="one").exit_code == 0
    listed_only = jail.Profile(allow_exec=("sh",), home="one")
    assert sh("test -f ~/true && ~/true", listed_only).exit_code == 126


def test_a_project_home_is_for_one_directory_at_one_path(ws, tmp_path):
    work, moved = tmp_path / "work", tmp_path / "moved"
    work.mkdir()
    sh("echo token > ~/login", home="project", workspace=work)
    work.rename(moved)
    result = sh("cat ~/login", home="project", workspace=moved)
    assert not result.stdout and "has moved" in result.warnings[0]
    assert sh("cat ~/login", home=result.warnings[0].split()[-1]).stdout == "token\n"
    sh("echo token > ~/login", home="project", workspace=moved)
    shutil.rmtree(moved)
    moved.mkdir()  # On ext4 it gets the same inode number.
    result = sh("cat ~/login", home="project", workspace=moved)
    assert not result.stdout and "not the directory" in result.warnings[0]


def test_removal_copes_with_what_a_jail_left(cli, home, secret):
    deep = "import os\nfor _ in range(2500): os.mkdir('dd'); os.chdir('dd')"
    script = f"""cd; ln -s {secret.parent} link; head -c 100000 /dev/urandom > data
        {PYTHON} -c "{deep}"; mkdir -p shut/in; chmod 0 shut/in shut"""
    assert sh(script, home="one").exit_code == 0
    assert listed(cli)["one"]["size"] >= 100000
    sh("chmod 0 ~", home="one")
    before = tree(secret.parent)
    assert cli("homes", "remove", "one").returncode == 0
    assert not os.listdir(stored(home, "")) and tree(secret.parent) == before
    assert "no home" in cli("homes", "remove", "..").stderr


def test_verify_states_the_home_and_leaves_it_alone(home):
    sh("echo token > ~/login", home="one")
    before = tree(stored(home, ""))
    request = options.request("reader", None, {"home": "one"})
    with Owner(request._replace(hooks=request.hooks._replace(verifying=True))) as owner:
        lines = exposure.worst_case(owner.plan, {}, ())
        assert len(os.listdir(stored(home, ""))) == 2
    assert "change the home one" in " ".join(lines) and "change nothing" not in " ".join(lines)
    assert tree(stored(home, "")) == before


def test_bad_names_and_unknown_formats_are_refused(home):
    for name in ("", "..", "a/b", "~", "x" * 65, True):
        with pytest.raises(jail.ProfileError, match="cannot name a home"):
            sh("true", home=name)
    sh("true", home="one")
    (stored(home, "one") / "home.json").write_text('{"version": 2}')
    with pytest.raises(jail.SetupError, match="format 1"):
        sh("true", home="one")


@pytest.mark.skipif(os.getuid() != 0, reason="--user needs root")
def test_another_user_has_it_with_a_stage(public_directory, home):
    given = {"user": "nobody", "workspace": public_directory, "home": "one"}
    assert sh("echo kept > ~/.config/note", **given).exit_code == 0
    assert sh("cat ~/.config/note; touch new", stage=True, **given).stdout == "kept\n"
    assert not Path(public_directory, "new").exists()
    with pytest.raises(jail.ProfileError, match="belongs to uid"):
        sh("true", home="one")
