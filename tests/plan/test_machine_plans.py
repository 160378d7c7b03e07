"""What a plan tells commands about the machine, on hosts that exist only as tables."""

import pytest
from fake_host import DEBIAN, DIRECTORY, PROGRAM, FakeHost, Special, link

from jail import Profile
from jail.features.limits import plan as runtimes
from jail.plan.phases import plan
from jail.plan.rules import decide
from jail.policy.options import Request

pytestmark = pytest.mark.no_jail

ACCOUNTS = {
    "/usr/bin/zsh": PROGRAM,
    "/etc/passwd": (
        "root:hash:0:0:Carol Admin:/root:/bin/sh\n"
        "postgres:x:104:110::/var/lib/postgresql:/bin/sh\n"
        "alice:x:1000:1000:Alice:/home/alice:/bin/zsh\n"
        "bob:x:1001:1001:Bob:/home/bob:/bin/sh\n"
    ),
    "/etc/group": "root:x:0:\nsudo:x:27:alice,bob\nteam:x:1000:bob\nbob:x:1001:\n",
}


def dev(files=None, variables=None, **settings):
    host = FakeHost({**DEBIAN, "/work": DIRECTORY, **(files or {})}, variables)
    return plan(Request(Profile(**{"allow_exec": None, **settings}), "/work"), host)


def text_of(made, path):
    return next(step.source for step in made.spec.steps if step.target == path)


def test_the_usual_accounts_are_listed_but_no_other_person():
    made = dev(ACCOUNTS)
    assert text_of(made, "/etc/passwd").splitlines() == [
        "root:x:0:0::/root:/bin/sh",
        "nobody:x:65534:65534::/nonexistent:/bin/false",
        "alice:x:1000:1000::/home/jail:/bin/zsh",
    ]
    groups = ["root:x:0:", "sudo:x:27:", "nogroup:x:65534:", "team:x:1000:"]
    assert text_of(made, "/etc/group").split() == groups


@pytest.mark.parametrize("name", ["LANG", "LC_ALL", "LANGUAGE", "TZ", "SHELL", "EDITOR", "VISUAL"])
def test_these_variables_carry_nothing_else(name):
    assert "canary" not in str(dev(variables={name: "canary-token"}).env)


def test_an_allowlist_stays_bare():
    variables = {"TZ": "UTC0", "LANG": "de_DE.UTF-8", "SHELL": "/bin/zsh"}
    assert variables.items() <= dev(ACCOUNTS, variables).env.items()
    made = dev(ACCOUNTS, variables, allow_exec=(), memory=1 << 29, cpus=1)
    assert set(made.env) == {"PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR"}
    assert made.env["LANG"] == "C.UTF-8" and "root" not in text_of(made, "/etc/passwd")


def test_runtimes_are_told_only_of_limits_that_they_would_pass():
    small = dev(memory=1 << 30, cpus=1.5).env
    assert small["GOMAXPROCS"] == "2" and small["GOMEMLIMIT"] == str(768 << 20)
    assert "-XX:ActiveProcessorCount=2" in small[runtimes.JVM_OPTIONS]
    assert runtimes.JVM_OPTIONS not in dev(memory=16 << 30, cpus=2).env
    assert not dev(memory=64 << 30, cpus=16).env.keys() & set(runtimes.VARIABLES)


def test_the_users_own_settings_win():
    own = (("NODE_OPTIONS", "--trace-gc"), ("JAVA_TOOL_OPTIONS", ""), ("GOMAXPROCS", "9"))
    env = dev(memory=1 << 30, cpus=1, env_set=own).env
    assert env["NODE_OPTIONS"] == "--max-old-space-size=512 --trace-gc"
    assert env["GOMAXPROCS"] == "9" and "JAVA_TOOL_OPTIONS" not in env
    options = dev(memory=1 << 30, env_set=own, ask=True).env["JAVA_TOOL_OPTIONS"]
    assert "trustStore" in options and "MaxRAM" not in options


def shows(made, path):
    rule = decide(made.rules, path)
    return rule is not None and rule.from_host


def test_a_key_among_the_certificates_is_hidden():
    made = dev({"/etc/ssl/certs/ca.pem": "", "/etc/ssl/certs/own.pem": Special(0o100600)})
    assert shows(made, "/etc/ssl/certs/ca.pem") and not shows(made, "/etc/ssl/certs/own.pem")


def test_a_private_file_is_found_among_any_number_of_certificates():
    links = {f"/etc/ssl/certs/{number:08x}.0": link("ca.pem") for number in range(1100)}
    made = dev(links | {"/etc/ssl/certs/ca.pem": "", "/etc/ssl/certs/own.pem": Special(0o100600)})
    assert shows(made, "/etc/ssl/certs/ca.pem") and not shows(made, "/etc/ssl/certs/own.pem")
