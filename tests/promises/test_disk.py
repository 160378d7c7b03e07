"""`limits.disk`. Each command stops by itself after a few hundred megabytes."""

import tempfile
import time

import images
import psutil
import pytest
from support import eventually, py, sh

import jail
from jail.features.limits.launcher_confined.disk import WriteCounts

FILL = "for n in $(seq 40); do head -c 5000000 /dev/zero > {}/f$n; sleep 0.01; done"


def is_refused(result):
    found = [(denial.kind, denial.target, denial.reason) for denial in result.denials]
    return result.exit_code != 0 and found == [("limit", "disk", jail.Reason.LIMIT)]


@pytest.mark.parametrize("place", ["scratch", "stage", "home", "image"])
def test_disk(place):
    options, where = {
        "scratch": ({"scratch": True}, "."),
        "stage": ({"stage": True}, "."),
        "home": ({"home": "mine"}, "~"),
        "image": ({"scratch": True, "image": images.tiny()}, "/usr"),
    }[place]
    with jail.Jail("dev", disk="20M", **options) as j:
        small = ["sh", "-c", f"head -c 5000000 /dev/zero > {where}/small"]
        assert j.run(small).exit_code == 0
        result = j.run(["sh", "-c", FILL.format(where)])
        assert is_refused(result) and result.enforced["disk"] == "watchdog"
        assert j.run(["sh", "-c", f"test ! -e {where}/f40"]).exit_code == 0
        assert is_refused(j.run(["sh", "-c", f"head -c 5000000 /dev/zero > {where}/more"]))
        assert j.run(["sh", "-c", f"rm {where}/f* {where}/more"]).exit_code == 0
        assert j.run(small).exit_code == 0


WAYS = {
    "empty files": "for n in range(3000): open(str(n), 'w').close()\ntime.sleep(WAIT)",
    "a shut directory": "os.mkdir('d'); f = open('d/f', 'wb'); os.chmod('d', 0); f.write(DATA)",
    "a deleted file": "f = open('f', 'wb'); os.unlink('f'); f.write(DATA); time.sleep(WAIT)",
    "a nameless file": "os.write(os.open('.', os.O_TMPFILE | 1), DATA); time.sleep(WAIT)",
    "one fallocate": "os.posix_fallocate(os.open('f', os.O_CREAT | 1), 0, len(DATA))",
    # A busy machine may measure only after a command this short has ended.
    "many fallocates": "for n in range(9): os.posix_fallocate(os.open(str(n), 65), 0, 1 << 20)\n"
    "time.sleep(WAIT)",
}


@pytest.mark.parametrize("way", WAYS)
def test_no_way_round(way):
    code = "import os, time; DATA = bytes(9 << 20); WAIT = {}\n" + WAYS[way]
    assert is_refused(py(code.format(20), scratch=True, disk="4M"))
    assert py(code.format(0.1), scratch=True, disk="40M").exit_code == 0


@pytest.mark.parametrize("way", ["write", "mount"])
def test_a_stage_counts_inside_a_wider_grant(way, tmp_path, monkeypatch):
    (inner := tmp_path / "outer/inner").mkdir(parents=True)
    monkeypatch.chdir(inner)
    grant, path = (inner.parent, inner) if way == "write" else ("..:/in:rw", "/in/inner")
    with jail.Jail("dev", stage=True, disk="4M", **{way: [grant]}) as j:
        j.write_file(f"{path}/../beside", bytes(5 << 20))
        with pytest.raises(jail.DeniedError, match=r"limits\.disk"):
            j.write_file(f"{path}/big", bytes(5 << 20))


def test_an_odd_name_of_a_mapped_file_is_measured():
    code = (
        "import mmap, os, time\n"
        "fd = os.open('a\\rb', os.O_CREAT | os.O_RDWR); os.write(fd, bytes(4096))\n"
        "m = mmap.mmap(fd, 0); os.unlink('a\\rb'); time.sleep(0.5)"
    )
    assert py(code, scratch=True, disk="4M").exit_code == 0


def test_holes_links_and_tmp_do_not_count():
    script = (
        "truncate -s 1G holes; head -c 3M /dev/zero > a; ln a b; ln a c;"
        "exec 3> /tmp/t; rm /tmp/t; head -c 9M /dev/zero >&3; sleep 0.2"
    )
    assert sh(script, scratch=True, disk="4M").exit_code == 0


@pytest.mark.parametrize("place", ["/var/tmp", "/dev/shm"], ids=["disk", "tmpfs"])
def test_only_the_writer_is_ended(place, monkeypatch, request):
    state = tempfile.TemporaryDirectory(dir=place)
    request.addfinalizer(state.cleanup)
    monkeypatch.setenv("XDG_STATE_HOME", state.name)
    with jail.Jail("task", disk="10M") as j:
        bystander = j.spawn(["sh", "-c", "while :; do sleep 0.01; done"])
        assert is_refused(j.run(["sh", "-c", FILL.format(".")]))
        j.run(["sleep", "0.1"], check=True)
        assert bystander.poll() is None


def test_a_write_that_was_counted_before_it_was_measured_still_has_its_writer():
    counts, writer, bystander = WriteCounts(), 1, 2
    assert counts.explain(0, {writer: 5 << 20, bystander: 0}) == {writer}
    assert counts.explain(5 << 20, {writer: 5 << 20, bystander: 4096}) == {writer}
    assert counts.explain(5 << 20, {writer: 5 << 20, bystander: 4096}) == set()


def test_write_file():
    with jail.Jail("task", disk="4M") as j:
        for _ in range(8):
            j.write_file("same", bytes(1 << 20))
        j.write_file("/tmp/elsewhere", bytes(5 << 20))
        with pytest.raises(jail.DeniedError, match=r"limits\.disk"):
            j.write_file("big", bytes(4 << 20))


def test_a_home_that_is_too_full_already_can_be_cleared():
    sh("head -c 9M /dev/zero > ~/big", home="mine")
    assert is_refused(sh("head -c 2M /dev/zero > ~/more", home="mine", disk="4M"))
    assert sh("rm ~/big", home="mine", disk="4M").exit_code == 0


def test_a_jail_that_goes_on_adding_is_ended():
    with jail.Jail("task", disk="4M") as j:
        for turn in range(300):
            script = f"for n in 1 2 3 4 5; do fallocate -l 1M {turn}-$n; done"
            if j.run(["sh", "-c", script]).aborted:
                break
        assert j.closed


def test_a_tree_too_deep_to_measure_ends_the_jail():
    result = sh(f"mkdir -p {'d/' * 600}; sleep 20", scratch=True, disk="40M")
    assert result.aborted and "nested more than" in result.warnings[-1]


def meters():
    return [p for p in psutil.Process().children(recursive=True) if p.name() == "jail-disk"]


def test_the_meter_rests_with_the_jail_and_the_jail_ends_with_the_meter():
    eventually(lambda: not meters())
    with jail.Jail("task", disk="100G") as j:
        j.spawn(["sleep", "60"])
        [meter] = meters()

        def rests():
            before = meter.num_ctx_switches()
            time.sleep(0.3)
            return meter.num_ctx_switches() == before

        eventually(rests)
        meter.kill()
        eventually(lambda: j.closed)


def test_it_says_so_where_it_bounds_nothing():
    result = sh("true", disk="4M")
    assert "disk" not in result.enforced and "bounds nothing" in result.warnings[0]
