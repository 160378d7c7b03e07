"""What a jail gets of /etc: a package's file as it was shipped, or a named one."""

import base64
import hashlib
import json
import subprocess

import pytest
from fake_host import DEBIAN, DIRECTORY, FakeHost, Special, link
from support import need

from jail import Profile
from jail.plan.phases import plan
from jail.plan.rules import decide
from jail.policy.options import Request

MAIN, TEXT = "/etc/tool/main.conf", "password = example\n"
MD5 = hashlib.md5(TEXT.encode()).hexdigest()
SHA1 = base64.b64encode(hashlib.sha1(TEXT.encode()).digest()).decode()


def status(*paths, section="devel", state="installed"):
    lines = "".join(f" {path} {MD5}\n" for path in paths)
    stanza = f"Package: tool\nStatus: install ok {state}\nSection: {section}\nConffiles:\n{lines}"
    return {"/var/lib/dpkg/status": f"Package: first\n\n{stanza}Description: x\n /etc/x {MD5}\n"}


RECORDS = {
    "dpkg": status(MAIN),
    "apk": {"/usr/lib/apk/db/installed": f"P:t\nF:etc\nF:etc/tool\nR:main.conf\nZ:Q1{SHA1}\n\n"},
}
TOOL = {"/usr/share/tool": DIRECTORY, MAIN: TEXT} | RECORDS["dpkg"]


def dev(files, **settings):
    host = FakeHost({**DEBIAN, "/work": DIRECTORY, **files})
    return plan(Request(Profile(**{"allow_exec": None, **settings}), "/work"), host)


def shows(made, path):
    rule = decide(made.rules, path)
    return rule is not None and rule.from_host


@pytest.mark.parametrize("manager", RECORDS)
def test_a_file_is_given_only_as_it_was_shipped(manager):
    files = RECORDS[manager] | {MAIN: TEXT, "/etc/tool/added": TEXT, "/etc/x": TEXT}
    made = dev(files)
    assert shows(made, MAIN) and not shows(made, "/etc/tool/added") and not shows(made, "/etc/x")
    assert not shows(dev(files | {MAIN: TEXT + "db_pass = canary\n"}), MAIN)
    assert not shows(dev(files | {MAIN: Special(0o100640, TEXT)}), MAIN)
    assert not shows(dev(files | {"/etc/tool": Special(0o040750)}), MAIN)
    assert not shows(dev(files, allow_exec=()), MAIN)


def test_a_file_that_is_added_later_is_not_in_the_jail():
    assert not shows(dev(TOOL), "/etc/tool/later")


@pytest.mark.parametrize(
    "record",
    [
        status(MAIN, section="admin"),
        status(MAIN, state="config-files"),
        {"/var/lib/dpkg/status": "\nConffiles:\n"},
        {"/var/lib/dpkg/status": "\0\nConffiles:\n \n x\n\n\nConffiles:\n /etc"},
        {"/var/lib/dpkg/status": "", "/usr/lib/apk/db/installed": "\nF:etc\nZ:Q1=x\nZ:Q1é"},
        {"/var/lib/dpkg/status": "", "/var/lib/ucf/hashfile": f"{MD5}  {MAIN}\n"},
    ],
)
def test_these_records_give_nothing(record):
    assert not shows(dev(TOOL | record), MAIN)


def test_a_record_that_the_jail_can_write_gives_nothing():
    assert not shows(dev(TOOL, write=("/var/lib/dpkg",)), MAIN)


def test_ucf_s_templates_and_the_links_to_them_are_given():
    ini, enabled = "/etc/php/8/mods-available/a.ini", "/etc/php/8/cli/conf.d/a.ini"
    made = dev({"/var/lib/ucf/hashfile": f"{MD5}  {ini}\n", ini: TEXT, enabled: link(ini)})
    assert shows(made, ini) and any(s[1:3] == (enabled, ini) for s in made.spec.steps)


@pytest.mark.parametrize(
    "path",
    [
        "/etc/man_db.conf",
        "/etc/java-17-openjdk/security/java.security",
        "/etc/java/java-21-openjdk/java-21-openjdk-21.0/conf/security/policy/unlimited/a.policy",
    ],
)
def test_a_named_file_needs_no_record(path):
    made = dev({path: "edited", f"{path}.old": "canary"})
    assert shows(made, path) and not shows(made, f"{path}.old")


def test_a_profile_s_file_takes_the_place_of_a_package_s():
    files = TOOL | status(MAIN, "/etc/tool/local") | {"/etc/tool/local": TEXT}
    made = dev(files, etc=(("tool/local", "ours"),))
    assert any(step[1:3] == ("/etc/tool/local", "ours") for step in made.spec.steps)
    assert shows(made, MAIN)


def test_an_edit_makes_the_plan_stale():
    made = dev(TOOL)
    made.host.machine.put(MAIN, "password = hunter2, longer")
    assert not made.host.unchanged()


def test_a_login_in_etc_stays_out_until_the_hint_is_followed(cli, tmp_path):
    (app := tmp_path / "etc/demoapp").mkdir(parents=True)
    (app / "shipped.conf").write_text(TEXT)
    (app / "edited.conf").write_text("db_pass = canary\n")
    (record := tmp_path / "status").write_text(
        *status("/etc/demoapp/shipped.conf", "/etc/demoapp/edited.conf").values()
    )
    under = ["bwrap", "--dev-bind", "/", "/", "--overlay-src", "/etc", "--overlay-src", app.parent]
    under += ["--ro-overlay", "/etc", "--tmpfs", "/var/lib"]
    under += ["--ro-bind", record, "/var/lib/dpkg/status"]
    need(subprocess.run([*under, "true"]).returncode == 0, "a bubblewrap that makes overlays")
    command = ("--", "cat", "/etc/demoapp/shipped.conf", "/etc/demoapp/edited.conf")
    done = json.loads(cli("run", "-p", "dev", "--json", *command, under=under).stdout)
    assert done["stdout"] == TEXT
    fix = done["hints"][0]["fix"]
    assert "canary" in cli("run", "-p", "dev", *fix, *command, under=under).stdout
