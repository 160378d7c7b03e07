"""No jail changes what git's settings would execute, and a `.git` file earns no forged grant."""

import os

import pytest
from support import git, make_repository, reaching_the_host, sh

import jail

pytestmark = pytest.mark.usefixtures("repository")


def touch(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.mark.parametrize(
    "text",
    [
        "[core] hooksPath = tools",
        '[filter "x"]\nclean = sh tools/run %f',
        '[diff "x"]\ntextconv = "cd tools && ./run"',
        "[alias]\nx = !sh -c 'exec $(git rev-parse --show-toplevel)/tools/run'",
        '[merge "x"]\ndriver = env A=b python3 -m tools.run %A',
        "[credential]\nhelper = !$PWD/tools/run >> other",
        '[includeIf "onbranch:later"]\npath = {ws}/tools/run',
    ],
)
@pytest.mark.parametrize("scope", ["ws/.git/config", "home/.gitconfig"])
def test_what_a_setting_leads_to_is_protected(ws, tmp_path, scope, text):
    touch(ws / "tools/run", ws / "other")
    append(tmp_path / scope, text.format(ws=ws) + "\n")
    assert reaching_the_host("tools/run", "other") == ["other"]


@pytest.mark.parametrize("scope", ["system", "xdg", "worktree", "variable", "enclosing"])
def test_every_scope_counts(ws, home, tmp_path, monkeypatch, scope):
    touch(ws / "sub/run", ws / "sub/other")
    files = {"xdg": home / ".config/git/config", "worktree": ws / ".git/config.worktree"}
    touch(file := files.get(scope, tmp_path / "system"))
    file.write_text("[core]\npager = sub/run\n")
    if scope == "system":
        monkeypatch.setenv("GIT_CONFIG_SYSTEM", str(file))
    elif scope == "variable":
        monkeypatch.setenv("GIT_CONFIG_PARAMETERS", "'core.Pager'='sub/run'")
    elif scope == "enclosing":
        git("config", "core.pager", "sub/run")
    workspace = ws / "sub" if scope == "enclosing" else ws
    other = str(ws / "sub/other")
    assert reaching_the_host(ws / "sub/run", other, workspace=workspace) == [other]


def test_a_global_file_that_lives_in_the_workspace_is_protected(ws, home):
    (home / ".gitconfig").rename(ws / "gitconfig")
    (home / ".gitconfig").symlink_to(ws / "gitconfig")
    assert reaching_the_host("gitconfig", "README.md") == ["README.md"]


def test_a_program_on_a_writable_path_is_protected_and_a_missing_one_watched(ws, monkeypatch):
    touch(ws / "bin/strip-output")
    monkeypatch.setenv("PATH", f"{ws}/bin:{os.environ['PATH']}")
    git("config", "filter.a.clean", "strip-output")
    git("config", "filter.b.clean", "python3 -m stripper")
    assert reaching_the_host("bin/strip-output", "bin/other") == ["bin/other"]
    assert any("stripper.py" in warning for warning in sh("touch stripper.py").warnings)


@pytest.mark.parametrize("key", ["core.pager", "include.path"])
@pytest.mark.parametrize("is_named_later", [False, True])
@pytest.mark.parametrize("content", ["# same", "# other"])
def test_a_script_that_the_host_removes_is_watched(ws, key, is_named_later, content):
    touch(script := ws / "tools/run")
    script.write_text("# same\n")
    if not is_named_later:
        git("config", key, script)
    with jail.Jail("dev") as box:
        git("config", key, script)
        box.run(["true"])
        script.unlink()
        warnings = box.run(["sh", "-c", f"echo '{content}' > tools/run"], check=True).warnings
    assert any("the command changed" in each for each in warnings) == (content == "# other")


def test_a_setting_that_the_host_adds_between_runs_counts(ws):
    assert reaching_the_host("run") == ["run"]
    git("config", "--global", "core.editor", "./run")
    assert reaching_the_host("run") == []


def test_a_stage_flags_scripts_and_no_sample_hooks(ws):
    touch(ws / "clean.sh")
    git("config", "--global", "filter.x.clean", "sh clean.sh")
    result = sh("echo >> clean.sh; touch other; git init -q new", stage=True)
    flagged = {change.path for change in jail.Stage(result.stage).changes() if change.executed}
    assert flagged == {"clean.sh"}


def test_restored_sample_hooks_raise_no_warning_and_a_real_one_does():
    assert sh("touch .git/hooks/new.sample").warnings == []
    assert sh("touch .git/hooks/pre-commit").warnings != []


def test_a_submodules_pointer_and_scripts_are_protected(ws, tmp_path):
    touch(tmp_path / "library/run")
    make_repository(tmp_path / "library")
    git("-c", "protocol.file.allow=always", "submodule", "add", "-q", tmp_path / "library", "lib")
    git("config", "core.pager", "./run", cwd="lib")
    git("rm", "-q", "--cached", "lib")
    assert reaching_the_host("lib/.git", "lib/run", "lib/other") == ["lib/other"]


def crowd(ws):
    for number in range(200):
        (ws / f"d{number}").mkdir()


@pytest.mark.parametrize("index", ["--index-version=2", "--index-version=4", "--split-index"])
def test_an_embedded_repository_in_the_index_is_protected_at_any_depth(ws, index):
    crowd(ws)
    touch(ws / "z/y/x/file", ws / "z" / ("long" * 50))
    make_repository(ws / "z/y/x")
    git("add", "z")
    git("update-index", index)
    assert reaching_the_host("z/y/x/.git/config", "z/y/x/.git/hooks/a", "z/y/x/file") == [
        "z/y/x/file"
    ]


def test_untracked_bare_and_granted_repositories_are_protected(ws, tmp_path):
    git("init", "-q", "vendor/clone")
    git("init", "-q", "--bare", "remote.git")
    git("init", "-q", beside := tmp_path / "beside")
    configs = ["vendor/clone/.git/config", "remote.git/config", beside / ".git/config"]
    assert reaching_the_host(*configs, beside / "file", write=[beside]) == [str(beside / "file")]


def test_a_deep_repository_that_a_run_adds_is_protected_in_the_next(ws):
    crowd(ws)
    script = """mkdir -p z/y/x/w; git init -q z/y/x/w; git -C z/y/x/w commit -qm a --allow-empty
    git add z; touch d*"""
    assert sh(script).warnings == []
    git("rm", "-qf", "--cached", "z/y/x/w")
    assert reaching_the_host("z/y/x/w/.git/config", "z/y/x/w/file") == ["z/y/x/w/file"]


def test_hostile_settings_neither_hang_nor_stop_a_launch(ws):
    git("init", "-q", "nested")
    os.mkfifo(ws / "fifo")
    aliases = "".join(f"a{n} = !{'x/' * 2000}{n}\n" for n in range(100))
    append(
        ws / "nested/.git/config", f'[includeIf "onbranch:x"]\npath = {ws}/fifo\n[alias]\n{aliases}'
    )
    assert "reached its bound" in sh("true").warnings[0] and reaching_the_host(".git/config") == []


def test_a_copied_pointer_behind_a_link_earns_no_grant(ws, tmp_path):
    (outer := tmp_path / "outer").mkdir()
    git("worktree", "add", "-q", outer / "wt")
    assert sh("cp wt/.git .git; mv wt old; ln -s . wt", workspace=outer).exit_code != 0
    (outer / "wt").rename(outer / "old")  # As a jail that did not find it could have.
    (outer / "wt").symlink_to(".")
    assert sh(f"touch {ws}/.git/planted", workspace=outer).exit_code != 0


def test_two_jails_cannot_forge_a_worktree_between_them(ws, tmp_path):
    (other := tmp_path / "other").mkdir()
    sh(f"""mkdir -p .git/worktrees/x; cd .git/worktrees/x; cp ../../HEAD .
    echo ../.. > commondir; echo {other}/.git > gitdir""")
    sh(f"echo gitdir: {ws}/.git/worktrees/x > .git", workspace=other)
    result = sh(f"touch {ws}/.git/planted", workspace=other)
    assert result.exit_code != 0 and not (ws / ".git/planted").exists()
    assert not (other / ".git").exists()


def test_a_worktree_of_a_repository_that_jails_wrote_works_every_time(tmp_path):
    sh("true")
    git("worktree", "add", "-q", linked := tmp_path / "linked")
    for _ in range(3):
        result = sh("git commit -qm x --allow-empty", workspace=linked)
        assert (result.exit_code, result.warnings) == (0, [])
