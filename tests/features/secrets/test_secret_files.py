"""The workspace's secret files: which are hidden, what their covers show, and those that come."""

import contextlib
import json
import os
import subprocess
import time

import pytest
from hypothesis import given, strategies as st
from staging import on_host
from support import JAIL, eventually, git, make_repository, sh

import jail
from jail.features.secrets import showing
from jail.features.secrets.plan import planning
from jail.owner.guard import Guard

SECRETS = [
    *(".env", ".env.local", "api/.env.production", "a/b/c/.env", ".env~", ".env.swp"),
    *(".env.local.bak", "api/#.env#", ".dev.vars", ".npmrc", ".netrc", ".pypirc"),
    *("..env.un~", ".env-old", ".env_backup"),
    *(".aws/credentials", "keys/id_ed25519", ".docker/config.json"),
]
PLAIN = [
    *(".env.example", ".envrc", "server.pem", "id_ed25519.pub", "config.json", "credentials"),
    *("node_modules/p/.env", "env~", ".environment", ".env-example"),
]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def with_canary(box, *paths):
    return box.run(["grep", "-ls", "canary", *paths], text=True).stdout.split()


@pytest.mark.parametrize("profile", ["reader", "review", "triage", "dev", "agent", "stage"])
def test_secret_files_are_hidden_at_any_depth_and_others_are_not(ws, profile):
    for name in (*SECRETS, *PLAIN, "cfg/dev"):
        write(ws / name, f"KEY=canary-{name}\n")
    (ws / ".env.development").symlink_to("cfg/dev")
    os.link(ws / ".env", ws / "second-name")
    (ws / "outbox").mkdir()
    with jail.Jail("dev", stage=True) if profile == "stage" else jail.Jail(profile) as box:
        assert with_canary(box, *SECRETS, *PLAIN, "cfg/dev", "second-name") == PLAIN


def test_a_grant_by_name_shows_one_and_a_profile_can_turn_the_search_off(ws, profile):
    for name in (".env", "api/.env", "web/.env"):
        write(ws / name, "KEY=canary\n")
    with jail.Jail("dev", read=["api/.env"]) as box:
        assert with_canary(box, ".env", "api/.env", "web/.env") == ["api/.env"]
    with jail.Jail(profile("[files]\nhide_dotenv = false")) as box:
        assert with_canary(box, ".env", "api/.env") == ["api/.env"]


@pytest.mark.parametrize("profile", ["reader", "dev"])
def test_a_cover_shows_what_git_and_the_template_have_and_other_names(ws, profile):
    write(ws / ".env", "PORT=3000\n")
    write(ws / ".env.example", "# Settings\nHOST=localhost\n")
    make_repository(ws)
    write(
        ws / ".env",
        '# Settings\r\nPORT=3000\r\nHOST=localhost\nexport KEY="a\nB=canary"\n# canary\n',
    )
    note, *lines = jail.run(["cat", ".env"], profile, text=True).stdout.splitlines()
    assert lines == ["# Settings", "PORT=3000", "HOST=localhost", "export KEY="]
    assert "canary" in jail.run(["cat", ".env"], profile, text=True, read=[note.split()[-1]]).stdout


def test_an_npmrc_keeps_its_registry_and_switches(ws):
    lines = ["registry=https://me:canary@example.com/", "ignore-scripts=true", "_authToken=123"]
    write(ws / ".npmrc", "\n".join([*lines, "//example.com/:_authToken=${TOKEN}"]))
    assert sh("tail -n +2 .npmrc").stdout.splitlines() == [
        "registry=https://example.com/",
        "ignore-scripts=true",
        "# _authToken=",
        "//example.com/:_authToken=${TOKEN}",
    ]


@given(st.sampled_from(["dotenv", "npmrc", "other"]), st.text("aB_=#\"' \r\n\\", max_size=30))
def test_no_value_is_shown_whatever_surrounds_it(kind, noise):
    for line in ("KEY=s3Cr3t", "# s3Cr3t", "s3Cr3t==", "key = 's3Cr3t'"):
        assert "s3Cr3t" not in showing.shown(kind, f"{noise}\n{line}\n{noise}", (), ".env")


@pytest.mark.parametrize("stage", [False, True])
def test_a_cover_is_the_jails_own_to_write(ws, stage):
    write(ws / "api/.env", "KEY=canary\n")
    result = sh("echo KEY=mine > api/.env; cat api/.env", stage=stage)
    assert (result.stdout, result.stage) == ("KEY=mine\n", None)
    assert (ws / "api/.env").read_text() == "KEY=canary\n"
    assert [warning.endswith("add --write api/.env") for warning in result.warnings] == [True]


@pytest.mark.parametrize("script", ["mv api srv", "rm api/.env"])
def test_a_cover_stays_in_place_and_the_hint_works(ws, script):
    write(ws / "api/.env", "KEY=canary\n")
    (hint,) = sh(script).hints
    assert f"--write {ws}/api/.env" in hint.advice and (ws / "api/.env").exists()
    assert sh(script, write=["api/.env"]).exit_code == 0


def test_the_user_learns_once_that_a_command_read_one(ws):
    write(ws / ".env", "URL=canary\n")
    with jail.Jail("dev") as box:
        assert box.run(["ls", "-l", ".env"]).warnings == []
        (warning,) = box.run(["sh", "-c", ". ./.env; echo $URL > built"]).warnings
        assert warning.endswith("--read .env") and box.run(["cat", ".env"]).warnings == []
    assert "--read .env" in jail.run(["cat", ".env"]).warnings[0]


@pytest.mark.parametrize("stage", [False, True])
def test_a_copy_of_the_template_reads_as_written(ws, stage):
    write(ws / ".env.example", "PORT=1\n")
    result = sh("cp .env.example .env; sleep 0.5; cat .env", stage=stage)
    assert (result.stdout, result.warnings) == ("PORT=1\n", [])
    if stage:
        jail.Stage(result.stage).apply()
    assert (ws / ".env").read_text() == "PORT=1\n"


@pytest.mark.parametrize("how", ["git switch -q b", "git clone -qb b . new; cd new"])
def test_what_git_checks_out_reads_as_written(ws, how):
    make_repository(ws)
    on_host("git switch -qc b; mkdir api; echo PORT=1 > api/.env; git add .; git commit -qm b")
    git("switch", "-q", "main")
    result = sh(f"sleep 0.2; {how}; sleep 0.5; cat api/.env")
    assert (result.stdout, result.warnings) == ("PORT=1\n", [])


def test_a_tracked_file_that_a_command_gives_new_values_is_hidden_until_it_is_granted(ws):
    write(ws / "api/.env.test", "PORT=1\n")
    make_repository(ws)
    commit = "git -c user.name=T -c user.email=t@example.com commit -qam port"
    with jail.Jail("dev") as box:
        warnings = box.run(["sh", "-c", "echo PORT=2 > api/.env.test"]).warnings
        assert f"--write {ws}/api/.env.test" in (warnings + box.run(["true"]).warnings)[0]
    assert (ws / "api/.env.test").read_text() == "PORT=2\n"
    assert sh(commit, write=["api/.env.test"]).warnings == []
    assert git("show", "@:api/.env.test") == "PORT=2\n"


@pytest.mark.parametrize(
    "trick",
    [
        "git add -f api/.env",
        "touch api/pyvenv.cfg",
        "mv api node_modules",
        "chmod 111 api",
        "ln -s .env api/.env.example",
    ],
)
def test_one_run_cannot_uncover_a_file_for_the_next(ws, trick):
    make_repository(ws)
    write(ws / "api/.env", "KEY=canary\n")
    sh(trick)
    result = sh("chmod 755 api; cat api/.env* node_modules/.env; git show :api/.env; echo ran")
    (ws / "api").chmod(0o755)
    assert "canary" not in result.stdout and result.stdout.endswith("ran\n")


def test_too_many_files_stop_the_launch_with_a_fix_that_works(ws, monkeypatch):
    monkeypatch.setattr(planning, "MAX_FILES", 5)
    for number in range(8):
        write(ws / f"big/.env.{number}", "KEY=canary\n")
    with pytest.raises(jail.SetupError, match=f"add --hide {ws}/big,"):
        sh("true")
    assert sh("true", hide=[ws / "big"]).exit_code == 0


LATER = [".env", "api/.env", "web/.env", "new/deep/.env.production", ".npmrc", "api/.env~"]


@pytest.mark.parametrize("options", [{}, {"stage": True}, {"profile": "review"}])
def test_a_secret_that_the_user_adds_meanwhile_is_hidden(ws, options):
    write(ws / "api/.env", "KEY=\n")
    write(ws / "web/index", "")
    make_repository(ws)
    with jail.Jail(**{"profile": "dev", "allow_exec": ["sh"]} | options) as box:
        look = ["sh", "-c", f"while read x; do grep -ls canary {' '.join(LATER)}; echo end; done"]
        with box.spawn(look) as process:

            def readable():
                process.stdin.write(b"\n")
                return list(iter(process.stdout.readline, b"end\n"))

            assert readable() == []
            on_host(f"mkdir -p new/deep; echo KEY=canary | tee -a {' '.join(LATER)}")
            time.sleep(1.2)  # An overlay shows new names within half a second.
            assert eventually(lambda: readable() == [])


def test_it_is_hidden_before_the_next_command_and_the_user_is_told(ws):
    with jail.Jail("dev") as box:
        write(ws / "new/.env", "KEY=canary\n")
        result = box.run(["cat", "new/.env"], text=True)
    assert result.stdout.endswith("\nKEY=\n") and f"--write {ws}/new/.env" in result.warnings[0]


def test_a_link_that_an_earlier_jail_made_shows_nothing(ws):
    sh("echo KEY= > .cache; ln .cache .env", check=True)
    on_host("echo KEY=canary >> .env")
    assert b"canary" not in jail.run(["cat", ".cache"]).stdout


@pytest.mark.parametrize("options", [{"profile": "review"}, {"profile": "dev", "stage": True}])
def test_a_save_opens_no_window_in_a_read_only_or_staged_workspace(ws, options):
    write(ws / ".env", "KEY=old\n")
    write(ws / "api/.env", "KEY=\n")
    names = ".env .env.local api/.env"
    spin = f"until test -e done; do for f in {names}; do read -r l < $f; echo $l; done; done"
    with jail.Jail(allow_exec=["sh"], max_output="none", **options) as box:
        assert box.enforced["secrets"] == "overlayfs"
        with box.spawn(["sh", "-c", f"({spin}) 2>&1 | grep -c canary"]) as process:
            on_host(f"""for n in $(seq 20); do for f in {names}; do
                echo KEY=canary > t; mv t $f; done; sleep 0.04; done; touch done""")
            assert process.stdout.read() == b"0\n"


def test_a_stage_does_not_overwrite_a_secret_that_its_mask_kept_out(ws):
    write(ws / "api/.env", "KEY=\n")
    with jail.Jail("dev", stage=True) as box:
        on_host("echo KEY=canary > api/.env")
        box.run(["sh", "-c", "echo PORT=1 >> api/.env"], check=True)
    assert jail.Stage(box.stage).apply().applied == []


def test_without_an_overlay_the_covers_are_mounts_and_that_is_reported(ws):
    write(ws / ".env", "KEY=canary\n")
    (ws / "mounted").mkdir()
    below = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", ws / "mounted"]
    done = subprocess.run([*below, *JAIL, "run", "--json", "cat", ".env"], capture_output=True)
    result = json.loads(done.stdout)
    assert result["enforced"]["secrets"] == "mounts" and result["stdout"].endswith("KEY=\n")


def test_a_masked_workspace_is_fresh_and_keeps_its_write_grants(ws):
    write(ws / ".env", "KEY=canary\n")
    (ws / "out").mkdir()
    with jail.Jail("reader", write=["out"], hide=["late"]) as box:
        box.run(["cat", "README.md", "new", "late"])
        on_host("echo saved > t; mv t README.md; echo new > new; echo canary > late")
        assert box.run(["cat", "README.md", "new", "late"]).stdout == b"saved\nnew\n"
        box.run(["sort", "-o", "out/copy", "new"], check=True)
    assert (ws / "out/copy").read_text() == "new\n"


def test_a_fifo_in_a_read_only_workspace_below_tmp_takes_no_write(ws):
    os.mkfifo(ws / "fifo")
    with open(os.open(ws / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as fifo:
        jail.run(["sort", "-o", "fifo", "README.md"], timeout=1)
        assert not fifo.read()
        jail.run(["sort", "-o", "fifo", "README.md"], "dev")
        assert fifo.read() == b"TODO: write\n"


@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_the_data_of_a_live_server_is_read_only(ws, when):
    (data := ws / "data").mkdir()
    with contextlib.ExitStack() as stack:
        box = stack.enter_context(jail.Jail("dev")) if when == "meanwhile" else None
        server = stack.enter_context(subprocess.Popen(["cat"], cwd=data, stdin=subprocess.PIPE))
        (data / "postmaster.pid").write_text(f"{server.pid}\n{data}\n")
        result = (box or stack.enter_context(jail.Jail("dev"))).run(["rm", "data/postmaster.pid"])
        assert result.exit_code == 1 and "would corrupt it" in result.warnings[0]
    assert sh("rm data/postmaster.pid").exit_code == 0


def test_a_grant_can_be_optional(ws, secret, profile):
    names = f'read_optional = ["{secret}", "/absent"]\nwrite_optional = ["{ws.parent}/out"]'
    optional = profile(f"[files]\n{names}")
    assert sh(f"cat {secret}", optional).stdout == "canary-secret"
    (ws.parent / "out").mkdir()
    assert sh("touch ../out/new", optional).exit_code == 0


@pytest.mark.parametrize("secret", ["api/.env", "api/below/.env"])
def test_one_in_a_barred_directory_is_heard_and_needs_no_search(ws, tmp_path, monkeypatch, secret):
    """Root can list any directory, so only an ordinary user can fail this."""
    (ws / "api").mkdir()
    (other := tmp_path / "other").mkdir()  # With a second tree, git's search is not this walk.
    monkeypatch.setattr(Guard, "look_everywhere", lambda self: None)
    with jail.Jail("dev", write=[other]) as j:
        j.run(["sh", "-c", "sleep 1; chmod 311 api"], check=True)
        write(ws / secret, "KEY=canary\n")
        write(ws / "api/notes", "canary\n")
        assert with_canary(j, secret, "api/notes") == ["api/notes"]


@pytest.mark.parametrize(
    ("script", "options"),
    [("grep canary /data/.env", ["--mount", "api:/data"]), ("sed -i s/K/L/ api/.env", [])],
)
def test_the_grant_that_a_warning_names_is_enough(cli, ws, script, options):
    (ws / "api").mkdir(exist_ok=True)
    (ws / "api/.env").write_text("KEY=canary\n")
    command = ["--", "sh", "-c", script]
    said = cli("run", "-p", "dev", *options, *command).stderr.partition("grant them, add ")[2]
    option, value = said.split()[:2]
    option = "--write" if "sed" in script and "or --write" in said else option
    assert cli("run", "-p", "dev", *options, option, value, *command).returncode == 0
