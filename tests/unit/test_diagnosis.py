"""The fixes that are offered, for hosts that this one is not."""

import pytest

from jail.server import diagnosis
from jail.tools.doctor.checks import findings
from jail.tools.doctor.facts import Facts

LIMITS = dict.fromkeys(("memory", "cpus", "processes"), "cgroup2")
SOUND = Facts(
    kernel="7.1.0",
    bwrap="/usr/bin/bwrap",
    bwrap_version="0.12.0",
    bwrap_is_setuid=False,
    user_namespaces=True,
    libseccomp="2.6.0",
    listener=True,
    landlock_abi=9,
    overlay=True,
    enforced={"exec": "noexec+landlock+binfmt_misc", **LIMITS},
    failure="",
    causes=[],
    cgroup_fix="delegate",
)
SYSTEMD = {"run/systemd/system/x": "", "sys/fs/cgroup/cgroup.controllers": "cpu memory pids"}


def host(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(content)
    return str(top)


@pytest.mark.parametrize(
    ("change", "problems"),
    [
        ({}, set()),
        ({"landlock_abi": 6}, {"landlock-sockets"}),
        ({"landlock_abi": 2}, {"landlock-sockets", "landlock-signals"}),
        ({"overlay": False}, {"overlayfs"}),
        ({"enforced": {"exec": "noexec", **LIMITS}}, {"binfmt_misc"}),
        ({"enforced": SOUND.enforced | {"cpus": "watchdog"}}, {"cgroups"}),
        ({"kernel": "5.4.0-1", "enforced": {}}, {"kernel", "jail"}),
    ],
)
def test_each_gap_is_found_alone(change, problems):
    assert {found.id for found in findings(SOUND._replace(**change)) if found.fixes} == problems


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ({"proc/sys/user/max_user_namespaces": "0"}, "user.max_user_namespaces=15000"),
        ({"proc/sys/kernel/unprivileged_userns_clone": "0"}, "unprivileged_userns_clone=1"),
        ({"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}, "apparmor_parser -r"),
        ({".dockerenv": ""}, "--security-opt"),
        ({"proc/self/cgroup": "0::/system.slice/a.service"}, "DynamicUser"),
    ],
)
def test_a_cause_comes_with_its_fix(tmp_path, files, fix):
    (cause,) = causes = diagnosis.causes(host(tmp_path, files))
    refused = findings(SOUND._replace(enforced={}, user_namespaces=False, causes=causes))
    assert fix in cause and any(found.fixes == (cause,) for found in refused)


@pytest.mark.parametrize(
    ("files", "fix"),
    [
        ({".dockerenv": ""}, "in a container"),
        ({"run/systemd/system/x": ""}, "unified_cgroup_hierarchy"),
        (SYSTEMD | {"sys/fs/cgroup/cgroup.controllers": "cpu"}, "cgroup_enable=memory"),
        (SYSTEMD | {"proc/self/cgroup": "0::/system.slice/a.service"}, "Delegate=yes"),
        (SYSTEMD, "enable-linger 1000"),
        (SYSTEMD | {"run/user/1000/bus": ""}, "Delegate=cpu memory pids"),
    ],
)
def test_the_way_to_cgroups_depends_on_the_host(tmp_path, files, fix):
    assert fix in diagnosis.cgroup_fix(1000, host(tmp_path, files))
