"""`jail profiles import`, judged by what real jails can do under the profile that it prints."""

import json
import os
import tomllib
from pathlib import Path

import pytest
from support import make_repository, reaching_the_host

import jail

SAMPLE = Path(__file__).parents[1] / "samples/srt-settings.json"
ACCESS = """for f; do
  if [ "$(cat "$f" 2>/dev/null)" != data ]; then echo none
  elif (: >> "$f") 2>/dev/null; then echo write; else echo read; fi
done"""


@pytest.fixture
def imported(cli, tmp_path):
    """Returns the profile's path and the notes."""

    def run(settings, *options):
        source = tmp_path / "settings.json"
        source.write_bytes(settings if type(settings) is bytes else json.dumps(settings).encode())
        done = cli("profiles", "import", *options, source)
        assert done.returncode == 0, done.stderr
        (tmp_path / "imported.toml").write_text(done.stdout)
        return tmp_path / "imported.toml", done.stderr

    return run


def make(names):
    paths = [Path(os.path.expanduser(name)).absolute() for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("data")
    return paths


def access(profile, names):
    result = jail.run(["sh", "-c", ACCESS, "sh", *make(names)], profile, text=True, check=True)
    return dict(zip(names, result.stdout.split(), strict=True))


def test_the_sample_keeps_its_precedence(imported):
    expected = {
        "main.py": "write",
        "setup.py": "read",
        "dist/a": "read",
        "dist/scratch/a": "read",
        "vault/key": "none",
        "vault/index.txt": "read",
        ".vscode/tasks.json": "read",
        "~/.aws/credentials": "none",
        "~/notes": "none",
    }
    make(expected)
    profile, notes = imported(SAMPLE.read_bytes())
    assert access(profile, expected) == expected
    assert "jail: ignored network.allowLocalBinding: " in notes
    assert "jail: ignored ignoreViolations: " in notes
    assert "ignored dist/scratch in filesystem.allowWrite: dist in filesystem.denyWrite" in notes
    assert "default reads are narrower" in notes


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, {"a": "read"}),
        ({"allowWrite": ["src/**"]}, {"src/a": "write", "a": "read"}),
        ({"allowWrite": ["."], "allowRead": [".", "src"]}, {"a": "write", "src/a": "write"}),
        ({"allowWrite": ["."], "denyRead": ["s"], "allowRead": ["./s/"]}, {"s/a": "write"}),
        ({"allowRead": ["."], "denyRead": ["s"]}, {"s/a": "none", "a": "read"}),
        ({"denyRead": ["s"], "allowWrite": ["s/out"]}, {"s/a": "none", "s/out/a": "write"}),
        ({"denyRead": ["s"], "allowWrite": ["s"]}, {"s/a": "none", "a": "read"}),
        ({"allowWrite": [".", "src"], "denyWrite": ["."]}, {"a": "read", "src/a": "read"}),
        ({"allowWrite": ["."], "denyWrite": ["{top}"]}, {"a": "read"}),
        ({"allowWrite": ["{top}"]}, {"a": "write", "~/a": "none"}),
        (
            {"allowWrite": ["d/e", "f"], "denyWrite": ["{top}/ws/d"]},
            {"d/e/a": "read", "f": "write"},
        ),
        ({"denyRead": ["{top}"], "allowRead": ["src"]}, {"a": "none", "src/a": "read"}),
        ({"denyRead": ["{top}", "/home"], "allowRead": ["."]}, {"a": "read", "../a": "none"}),
        ({"denyRead": ["~"], "allowRead": ["~/d"]}, {"~/d/a": "read", "~/a": "none"}),
        ({"denyWrite": ["~/d"]}, {"~/d/a": "none", "a": "read"}),
        ({"allowWrite": ["~/d"], "denyWrite": ["~/d/b"]}, {"~/d/a": "write", "~/d/b": "read"}),
        ({"allowWrite": ["~odd"]}, {"./~odd/a": "write", "a": "read"}),
        (
            {"allowWrite": ["."], "denyWrite": ["s"], "denyRead": ["s"], "allowRead": ["s/b"]},
            {"a": "write", "s/a": "none", "s/b": "read"},
        ),
        (
            {"allowWrite": ["."], "denyWrite": ["d"], "allowRead": ["d/e"], "denyRead": ["d/e/f"]},
            {"a": "write", "d/e/a": "read", "d/e/f": "none"},
        ),
        (
            {"allowWrite": ["/tmp", "/dev/null", "~/absent", "*.log", "src"]},
            {"src/a": "write"},
        ),
        (
            {"allowWrite": ["."], "denyRead": ["**/.env"], "denyWrite": ["*.pem"]},
            {"a/.env": "none", ".git/x/.env": "none", "k.pem": "read", "a/k.pem": "write"},
        ),
        (
            {"denyRead": ["src/**.key", "!a", "{a,b}*", "[!x]y", "top**"]},
            dict.fromkeys(["src/d/a.key", "!a", "{a,b}c", "xy", "zy", "tops/a"], "none")
            | {"a.key": "read"},
        ),
        (
            {"allowWrite": ["gen1/out", "a.pem", "src"], "denyWrite": ["gen*/**", "*.pem"]},
            {"gen1/out/a": "read", "a.pem": "read", "src/a": "write"},
        ),
        (
            {"denyRead": ["**/.env*", "s*"], "allowRead": [".env.example", "s1/open"]},
            {".env.example": "read", ".env.local": "none", "s1/open": "read", "s1/a": "none"},
        ),
        (
            {"allowRead": ["~/d"], "denyRead": ["~/**/*.key"]},
            {"~/d/e/a.key": "none", "~/d/a": "read"},
        ),
        ({"allowWrite": ["."], "denyWrite": ["{top}/w*"]}, {"a": "read"}),
    ],
)
def test_file_rules(imported, tmp_path, rules, expected):
    make(expected)
    settings = json.dumps({"filesystem": rules}).replace("{top}", str(tmp_path))
    assert access(imported(settings.encode())[0], expected) == expected


def test_a_search_depth_protects_at_any_depth(imported):
    profile, _ = imported({"filesystem": {"allowWrite": ["."]}, "mandatoryDenySearchDepth": 3})
    expected = {"a/b/.bashrc": "read", "a/.claude/agents/x": "read", "a/b/c": "write"}
    assert access(profile, expected) == expected


def test_a_link_does_not_lift_the_denial_of_its_target(imported, ws):
    make(["vault/key"])
    (ws / "docs").symlink_to("vault")
    profile, notes = imported({"filesystem": {"denyRead": ["vault"], "allowRead": ["docs"]}})
    assert access(profile, ["vault/key", "a"]) == {"vault/key": "none", "a": "read"}
    assert "ignored docs in filesystem.allowRead: it is a link" in notes


def test_a_redundant_grant_does_not_lift_a_safeguard(imported, ws):
    make_repository(ws)
    profile, _ = imported({"filesystem": {"allowWrite": [".", ".git/hooks"]}})
    assert reaching_the_host(".git/hooks/a", "a", profile=profile) == ["a"]


def test_the_workspace_option_decides_where_paths_start(imported, tmp_path, ws):
    settings = {"filesystem": {"allowWrite": ["."], "denyWrite": [str(ws)]}}
    (other := tmp_path / "other").mkdir()
    assert jail.Profile.load(imported(settings)[0]).workspace_mode == "read"
    profile, notes = imported(settings, "-w", other)
    assert jail.Profile.load(profile).workspace_mode == "write"
    assert f"compared for the workspace {other}" in notes


def test_absent_paths_are_reported(imported):
    _, notes = imported({"filesystem": {"allowWrite": ["out"], "denyWrite": ["out/lock"]}})
    assert "out in filesystem.allowWrite does not exist, and must" in notes
    assert "out/lock in filesystem.denyWrite does not exist; until it does" in notes


def test_credentials_stay_out(imported, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary")
    credentials = {
        "files": [{"path": "token", "mode": "mask"}],
        "envVars": [{"name": "TOKEN", "mode": "deny"}],
    }
    profile, notes = imported({"credentials": credentials, "filesystem": {"allowRead": ["token"]}})
    assert access(profile, ["token", "a"]) == {"token": "none", "a": "read"}
    assert b"canary" not in jail.run(["env"], profile, check=True).stdout
    assert "token is hidden, not masked" in notes


def test_a_users_own_dev_profile_adds_nothing(imported, home):
    (directory := home / ".config/jail/profiles").mkdir(parents=True)
    (directory / "dev.toml").write_text('extends = "dev"\nnetwork.allow = ["example.com"]')
    assert jail.Profile.load("dev").has_network
    assert not jail.Profile.load(imported({"network": {}})[0]).has_network


def test_host_rules(imported, cli):
    make(["vault/index.txt"])
    profile, _ = imported(SAMPLE.read_bytes())
    expected = {
        "example.com:5432": 0,
        "example.com:22": 1,
        "a.cdn.example.com:9000": 0,
        "cdn.example.com:443": 1,
        "upload.cdn.example.com:9000": 1,
        "api.example.com:8443": 0,
        "api.example.com:443": 1,
    }
    assert {to: cli("why", "-p", profile, "connect", to).returncode for to in expected} == expected


def test_no_port_means_any_port_and_a_denial_wins(imported, serve):
    allowed, denied = serve().port, serve().port
    network = {"allowedDomains": ["127.0.0.1"], "deniedDomains": [f"127.0.0.1:{denied}"]}
    fetch = ["curl", "-sf", "--noproxy", ""]
    with jail.Jail(imported({"network": network})[0]) as j:
        assert j.run([*fetch, f"http://127.0.0.1:{allowed}/hello"]).stdout == b"hello"
        assert "network.deny" in j.run([*fetch, f"http://127.0.0.1:{denied}/hello"]).denials[0].rule


def test_denied_addresses(imported):
    addresses = ["10.1.0.0/16", "fc00::/7", "203.0.113.7", "2001:db8::1"]
    profile, notes = imported({"network": {"deniedResolvedAddresses": addresses}})
    assert tomllib.loads(profile.read_text())["network"]["deny"] == ["203.0.113.7", "[2001:db8::1]"]
    assert "ignored 10.1.0.0/16" in notes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_accepted(imported, encoding):
    plain = imported(SAMPLE.read_bytes())[0].read_text()
    assert imported(SAMPLE.read_text().encode(encoding))[0].read_text() == plain


def test_hostile_names_are_escaped(imported):
    name = 'a"\nmode = 1\x1b'
    profile, notes = imported({"filesystem": {"denyRead": [name]}, "new\x1b": 1})
    assert jail.Profile.load(profile).hide == (name,)
    assert "unknown key" in notes and "\x1b" not in notes + profile.read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"filesystem": {"denyRead": ["a**b"]}}', "cannot express 'a**b'"),
        ('{"filesystem": {"denyWrite": ["[z-a]"]}}', "cannot express '[z-a]'"),
        ('{"filesystem": {"denyRead": ["/proc/*/environ"]}}', "its own /dev and /proc"),
        ('{"filesystem": {"denyRead": ["/"]}}', "cannot express /"),
        ('{"filesystem": {"denyRead": ["/proc/cpuinfo"]}}', "cannot express /proc/cpuinfo"),
        ('{"network": {"deniedResolvedAddresses": ["203.0.113.0/24"]}}', "takes no ranges"),
        ('{"network": {"httpProxyPort": 8080}}', "cannot express network.httpProxyPort"),
        ('{"filesystem": {"denyWrites": ["a"]}}', "did you mean 'filesystem.denyWrite'"),
        ('{"network": {}, "fileSystem": {"denyRead": ["a"]}}', "did you mean 'filesystem'"),
        ('{"filesystem": {"denyRead": ["a"], "denyRead": []}}', "appears twice"),
        ('{"filesystem": {"denyRead": "a"}}', "filesystem.denyRead: 'a' is not a list"),
        ('{"network": {"allowedDomains": ["*"]}}', "only in deniedDomains"),
        ('{"network": {"deniedDomains": ["https://example.com"]}}', "network.deniedDomains: "),
        ('{"credentials": {"files": ["a"]}}', 'an object with "path"'),
        ('{"network": []}', "must be an object"),
        ('{"model": "a"}', 'Claude Code, which have "sandbox"'),
        ('{"network": {}', "cannot read it as JSON: line 1"),
        ('{"sandbox": {"filesystem": {"denyReads": ["a"]}}}', "looks like a restriction"),
        ('{"sandbox": {}, "filesystem": {"denyRead": ["a"]}}', 'belongs in "sandbox"'),
        ('{"permissions": {"deny": ["Read(*.{key,pem})"]}}', "list each choice"),
        ('{"extends": "git-readonly"}', "fence config show"),
        ('{"extends": "./settings.json"}', "in a circle"),
        pytest.param(" " * 200_000, "at most 128 KiB", id="large"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_what_cannot_be_imported_prints_no_profile(cli, ws, text, message):
    (ws / "settings.json").write_text(text)
    done = cli("profiles", "import", "settings.json")
    assert (done.returncode, done.stdout) == (125, "")
    assert done.stderr.startswith("jail: settings.json: ") and message in done.stderr


def test_a_denied_pattern_hides_at_any_depth(imported):
    rules = {"denyRead": ["**/.env"], "allowWrite": ["."], "denyWrite": ["*.pem"]}
    expected = {"app/.env": "none", "app/a": "write", "a.pem": "read"}
    assert access(imported({"filesystem": rules})[0], expected) == expected


def test_the_smallest_claude_code_settings(imported):
    block = {"enabled": True, "network": {"allowedDomains": ["example.test"]}}
    profile = jail.Profile.load(imported({"sandbox": block})[0])
    assert (profile.allow_hosts, profile.workspace_mode) == (("example.test:*",), "write")


def test_claude_code_s_sandbox_and_permission_rules(imported):
    expected = {
        "a": "write",
        "vault/a": "none",
        "deep/er/a.key": "none",
        "notes.txt": "none",
        "deep/notes.txt": "write",
        "docs/a": "read",
        ".claude/settings.json": "read",
        "~/shared/a": "write",
        "~/other": "none",
    }
    make(expected)
    profile, notes = imported(SAMPLE.with_name("claude-settings.json").read_bytes())
    assert access(profile, expected) == expected
    assert jail.Profile.load(profile).allow_hosts == ("example.com:*", "docs.example.com:*")
    warning = "NOT ENFORCED: permissions.deny: Bash(git push:*)"
    assert warning in notes and warning in profile.read_text()
    assert "ignored excludedCommands" in notes and "itself: env, model" in notes
    assert "canary" not in notes + profile.read_text()


def test_a_relative_grant_in_the_user_s_file_does_not_open_claude_s_own_directory(cli, home):
    (file,) = make(["~/.claude/settings.json"])
    file.write_text('{"sandbox": {"filesystem": {"allowWrite": ["."], "denyRead": ["a"]}}}')
    files = tomllib.loads(cli("profiles", "import", file).stdout)["files"]
    assert "write" not in files and files["hide"] == ["a", "~/.claude/a"]


def test_fence_s_file_with_comments_and_a_parent(imported, tmp_path):
    (tmp_path / "team.json").write_text('{"extends": "code", "filesystem": {"denyRead": ["t"]}}')
    expected = {"a": "write", "t/a": "none", "vault/open/a": "none", "x/a.pem": "read"}
    make(expected)
    profile, notes = imported(SAMPLE.with_name("fence.jsonc").read_bytes())
    assert access(profile, expected) == expected
    assert jail.Profile.load(profile).allow_hosts == ("*.example.com:*", "localhost:5432")
    assert "NOT ENFORCED: command.deny: git push" in notes and "the template code" in notes


@pytest.mark.parametrize(
    ("grants", "expected"),
    [([], {"a": "none"}), (["."], {"a": "read"}), (["src"], {"a": "none", "src/a": "read"})],
)
def test_fence_s_default_denial_covers_the_workspace(imported, grants, expected):
    paths = make(expected)
    profile, _ = imported({"filesystem": {"defaultDenyRead": True, "allowRead": grants}})
    result = jail.run(["sh", "-c", ACCESS, "sh", *paths], profile, text=True, check=True)
    assert result.stdout.split() == list(expected.values())


def test_a_rule_cannot_break_out_of_its_comment(imported):
    profile, _ = imported({"command": {"deny": ['a\n[files]\nwrite = ["/srv"]']}})
    assert "write" not in tomllib.loads(profile.read_text())["files"]


def test_an_escaped_name_is_the_name(imported):
    profile, _ = imported(b'{"filesystem": {"denyRead": ["\\ud83d\\udd11"]}}')
    assert jail.Profile.load(profile).hide == ("\U0001f511",)
