"""Kills of a named jail's owner at random moments."""

import contextlib
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import JAIL, eventually, have_ended, holding, marker

import jail
from jail.features.named.storage import names

pytestmark = pytest.mark.timeout(3600)


def use(script, until):
    while not until():
        with contextlib.suppress(jail.SetupError), jail.Jail.connect("work") as j:
            while not j.closed:
                assert j.run(["sh", "-c", script]).exit_code in (0, 137)
                j.write_file("/tmp/note", "text")
        time.sleep(0.01)


def test_killing_an_owner_at_any_moment(count, named, cli, ws, secret, nothing_left):
    chance, mark, began = random.Random(3), marker(), time.monotonic()
    named()
    time_to_start = time.monotonic() - began
    cli("stop", "work")
    script = f"test -e {secret} && touch unconfined; setsid sleep {mark} & sleep 0.02"
    for turn in range(count(6, 200)):
        start = [*JAIL, "start", "--foreground", "-p", "dev", "--name", "work"]
        start += ["--stage"] if turn % 3 == 0 else []
        with subprocess.Popen(start, stderr=subprocess.PIPE) as owner, ThreadPoolExecutor() as pool:
            try:
                clients = [pool.submit(use, script, lambda o=owner: o.poll()) for _ in range(2)]
                if turn % 2:
                    time.sleep(time_to_start * chance.uniform(0.3, 1))
                else:  # It must start, whatever the last one left.
                    assert any(b"started work" in line for line in owner.stderr)
                    time.sleep(chance.uniform(0, 0.2))
                family = psutil.Process(owner.pid).children(recursive=True)
            finally:
                owner.kill()
        for client in clients:
            client.result()
        assert eventually(lambda family=family: have_ended(family) and not holding(mark))
    named()
    assert cli("stop", "work").returncode == 0 and os.listdir(names.directory()) == []
    assert not (ws / "unconfined").exists() and eventually(lambda: not holding(str(ws)))
    assert cli("audit", "check").returncode == 0
    nothing_left()
