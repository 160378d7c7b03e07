import json
import shutil
from pathlib import Path

from support import need, sh

import jail

HOSTILE = "</code></pre><img src=x onerror=\"document.title='owned'\">\x1b[2J\u202e"


def test_show_filters_and_stays_text(cli):
    jail.run(["echo", HOSTILE], agent_id="a", task_id="one")
    jail.run(["id"], agent_id="b", task_id="two")

    def actions(*options):
        lines = cli("audit", "show", "--json", *options).stdout.splitlines()
        return [json.loads(line)["action"] for line in lines]

    assert actions("--agent-id", "a") == actions("--task", "one") == ["command", "result"]
    assert actions("--risk", "medium") == ["exec"]
    assert len(actions("--since", "1h")) == 5 and actions("--until", "2001-01-01") == []
    shown = cli("audit", "show").stdout
    assert "\\x1b[2J" in shown and shown.replace("\n", "").isprintable()
    assert cli("audit", "show", "--since", "whenever").returncode == 125


def test_a_stored_version_1_log_still_opens_and_grows(cli, home):
    shutil.copytree(
        Path(__file__).parents[2] / "samples/audit-v1", home / ".local/state/jail/audit"
    )
    jail.run(["true"])
    assert cli("audit", "check").stdout == "ok: 4 records\n"
    followed = cli("audit", "show", "--follow", "--until", "0.001s", "--json").stdout.splitlines()
    assert ["cpu_time" in line for line in followed] == [False, False, False, True]


def test_the_report_in_a_browser(cli, tmp_path):
    from playwright.sync_api import sync_playwright

    need(shutil.which("chromium"), "chromium")
    jail.run(["echo", HOSTILE], agent_id=HOSTILE)
    sh("touch .envrc", agent_id="builder", stage=True)
    report = tmp_path / "report.html"
    assert cli("audit", "report", "-o", report).returncode == 0
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=offline
        ).new_page()
        page.goto(report.as_uri())
        rows = page.locator("tbody tr:visible")
        assert (page.title(), page.locator("img").count(), rows.count()) == (
            "jail audit report",
            0,
            5,
        )
        assert "<img src=x" in rows.last.inner_text() and page.locator("rect.alert").count() == 1
        page.fill("#words", "builder")
        assert rows.count() == 3
        page.select_option("#risk", "high")
        assert ".envrc" in rows.inner_text()
