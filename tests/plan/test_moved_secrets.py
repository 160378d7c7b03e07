"""A variable that moves a secret location moves its cover too."""

import pytest
from support import sh


@pytest.mark.parametrize(
    ("variable", "value", "file"),
    [
        ("CARGO_HOME", "{}", "credentials.toml"),
        ("CLAUDE_CONFIG_DIR", "{}/claude", "claude/.credentials.json"),
        ("GEMINI_CLI_HOME", "{}/", ".gemini/oauth_creds.json"),
        ("KUBECONFIG", "/nowhere:{}/second", "second"),
        ("XDG_CONFIG_HOME", "{}", "gh/hosts.yml"),
        ("XDG_DATA_HOME", "{}", "keyrings/login"),
    ],
)
def test_a_moved_secret_is_hidden_in_a_grant(tmp_path, monkeypatch, variable, value, file):
    (secret := (top := tmp_path / "granted") / file).parent.mkdir(parents=True)
    secret.write_text("canary")
    assert sh(f"cat {secret}", read=[top]).stdout == "canary"
    monkeypatch.setenv(variable, value.format(top))
    assert sh(f"cat {secret}", read=[top]).stdout == ""
    assert sh(f"cat {secret}", read=[top, secret]).stdout == "canary"


@pytest.mark.parametrize("value", ["/dev/null", "/tmp", "~", ".", "/"])
def test_a_value_that_names_something_else_hides_nothing(monkeypatch, value):
    monkeypatch.setenv("HISTFILE", value)
    assert sh("cat README.md > /dev/null && touch /tmp/x x").exit_code == 0
