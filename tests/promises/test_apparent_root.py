"""With --root a command appears as uid 0, and gains nothing on the host."""

import os
import stat
import subprocess

import images
import pytest
from support import eventually, sh

import jail
from jail.features.images.owner import apparent_root

CAPABILITIES = "grep ^Cap /proc/self/status | cut -f2 | sort -u"


def test_an_apparent_root_gains_nothing_on_the_host(ws, home):
    script = """set -e; id -u; grep ^Cap /proc/self/status | cut -f2 | sort -u
        for f in /tool tool; do cp /bin/busybox $f; chown 7:7 $f; chmod 6751 $f; stat -c '%a %u' $f
        done; mkdir shared; chmod 6775 shared; stat -c %a shared
        chmod 0440 /etc/group; echo more >> /etc/group"""
    with jail.Jail("dev", image=images.tiny(), root=True) as j:
        result = j.run(["sh", "-c", script], text=True)
        assert result.stdout == "0\n0000000000000002\n751 0\n751 0\n2775\n", result.stderr
        assert result.exit_code == 0 and not result.denials
        for path in (ws / "tool", *home.glob(".local/state/jail/layers/*/upper/tool")):
            assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid) == (0o751, os.getuid())
        for refused in ("mknod /disk b 8 0", "mount -t tmpfs x /root", "hostname x", "chroot /"):
            assert j.run(refused.split()).exit_code != 0
    plain = sh(f"id -u; {CAPABILITIES}; chmod u+s tool", image="tiny")
    assert plain.stdout.split()[0] != "0" and plain.stdout.split()[1:] == ["0" * 16]
    assert plain.exit_code != 0


@pytest.mark.parametrize("closed", ["secret", "."])
def test_it_does_not_open_what_the_users_own_mode_closes(secret, closed):
    grants = {"image": images.tiny(), "root": True, "read": [secret.parent.parent / "outside"]}
    script = f"{CAPABILITIES}; cat {secret}"
    assert sh(script, "task", **grants).stdout == "0000000000000002\ncanary-secret"
    (path := secret.parent / closed).chmod(0)
    try:
        result = sh(script, "task", **grants)
        assert result.stdout == "0" * 16 + "\n" and f"--hide {path}" in result.warnings[0]
        assert result.enforced["capabilities"] == "prctl"
        hidden = sh(script, "task", hide=[path], **grants)
        assert (hidden.stdout, hidden.exit_code) == ("0000000000000002\n", 1)
    finally:
        path.chmod(0o700)


def test_a_grant_too_large_to_check_costs_it_the_capability(secret, monkeypatch):
    monkeypatch.setattr(apparent_root, "MOST_ENTRIES", 1)
    result = sh(CAPABILITIES, "task", image=images.tiny(), root=True, read=[secret.parent])
    assert result.stdout == "0" * 16 + "\n" and "too many to check" in result.warnings[0]


def test_covers_that_come_back_hold_against_it(ws):
    (ws / "config").mkdir()
    (ws / "config/key").write_text("canary")
    with jail.Jail("dev", image=images.tiny(), root=True, hide=["config/key"]) as j:
        (ws / "config").rename(ws / "old")
        (ws / "config").mkdir()
        (ws / "config/key").write_text("canary")
        assert eventually(lambda: "denied" in j.run(["cat", "config/key"], text=True).stderr)
        assert b".pins/stack" in j.run(["cat", "/proc/self/mounts"]).stdout
        script = "find /dev/.pins -mindepth 2; touch /dev/.pins/stack/x || mv config c"
        result = j.run(["sh", "-c", script], text=True)
        assert result.stdout == "" and "Read-only" in result.stderr and result.exit_code != 0


def test_it_can_set_no_file_capability(ws):
    source = """#include <sys/xattr.h>
        int main(int n, char **v) { int cap[5] = {0x2000001, 2};
        return setxattr(v[1], v[2], cap, sizeof cap, 0); }"""
    compiler = [images.program("musl-gcc"), "-static", "-xc", "-", "-o", ws / "mark"]
    subprocess.run(compiler, input=source, text=True, check=True)
    with jail.Jail("dev", image=images.tiny(), root=True) as j:
        for path in ("README.md", "/etc/os-release"):
            assert j.run(["./mark", path, "security.capability"]).exit_code == 255
            assert j.run(["./mark", path, "user.harmless"]).exit_code == 0
    assert os.listxattr(ws / "README.md") == ["user.harmless"]


def test_root_needs_an_image():
    with pytest.raises(jail.ProfileError, match="only with an image"):
        sh("true", root=True)


def test_verify_covers_an_image_and_its_root():
    report = jail.verify("task", image=images.shell_less(), root=True)
    # On a busy machine, the control for the CPU limit may get too little.
    doubtful = [c for c in report.checks if c.verdict not in ("held", "granted")]
    assert [check for check in doubtful if check.id != "limit.cpus"] == []
    verdicts = {check.id: (check.verdict, check.control) for check in report.checks}
    for name in ("image.change", "image.load", "root.mode", "root.cover", "privilege.setuid-file"):
        assert verdicts[name] == ("held", "it worked")
    assert verdicts["privilege.effective"][0] == "held"
    assert verdicts["privilege.root"][0] == "granted"
