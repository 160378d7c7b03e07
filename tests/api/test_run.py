import dataclasses
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import eventually

import jail


def test_a_result(ws):
    result = jail.run(["grep", "-r", "TODO", "."], profile="reader", workspace=ws, text=True)
    assert (result.status, result.exit_code) == ("exited", 0)
    assert (result.stdout, result.stderr) == ("./README.md:TODO: write\n", "")
    assert result.duration > 0 and result.cpu_time >= 0 and result.id and result.stage is None
    assert result.enforced["syscalls"] == "seccomp"


def test_input_larger_than_a_pipe_and_input_that_is_never_read():
    data = os.urandom(900_000)
    assert jail.run(["cat"], input=data).stdout == data
    assert jail.run(["true"], input=data).exit_code == 0
    assert jail.run(["cat"], input=b"").stdout == jail.run(["cat"]).stdout == b""


def test_check_raises_with_the_result():
    with pytest.raises(jail.CommandError, match="allow-exec rm") as caught:
        jail.run(["rm", "x"], check=True)
    assert pickle.loads(pickle.dumps(caught.value)).result.exit_code == 126


@pytest.mark.parametrize(
    ("command", "more", "error", "words"),
    [
        ("ls -l", {}, TypeError, "no implicit shell"),
        (["echo", 1], {}, TypeError, "int"),
        (["true"], {"timout": 1}, TypeError, "timeout"),
        (["echo", "a\0b"], {}, jail.ProfileError, "NUL"),
        ([], {}, jail.ProfileError, "empty"),
        (["true"], {"read": "docs"}, jail.ProfileError, "not a list"),
        (["true"], {"env": {"A": "\0"}}, jail.ProfileError, "NUL"),
        (["true"], {"timeout": 0}, jail.ProfileError, "outside"),
        (["true"], {"cwd": "missing"}, jail.ProfileError, "No such"),
    ],
)
def test_bad_calls(command, more, error, words):
    with pytest.raises(error, match=words):
        jail.run(command, **more)


def test_an_argument_that_the_kernel_cannot_take():
    assert "too long" in jail.run(["echo", "x" * 200_000]).denials[0].rule


def test_a_profile_is_immutable_and_reusable():
    profile = jail.Profile.load("dev")
    with pytest.raises(dataclasses.FrozenInstanceError):
        profile.spawn = False
    assert jail.run(["sh", "-c", "echo $A"], profile, env={"A": "b"}).stdout == b"b\n"


def test_many_threads_and_no_leaks():
    jail.Jail().close()
    me = psutil.Process()
    before = me.num_fds(), len(me.children(recursive=True))
    with ThreadPoolExecutor(8) as threads:
        outputs = list(threads.map(lambda n: jail.run(["echo", str(n)]).stdout, range(48)))
    assert outputs == [b"%d\n" % n for n in range(48)]
    assert eventually(lambda: (me.num_fds(), len(me.children(recursive=True))) <= before)


def test_a_new_secret_is_hidden_although_plans_are_kept(ws):
    assert jail.run(["cat", ".env"]).exit_code == 1
    (ws / ".env").write_text("canary")
    assert b"canary" not in jail.run(["cat", ".env"]).stdout


def test_the_next_call_works_after_the_fork_server_is_killed():
    jail.run(["true"])
    (server,) = [p for p in psutil.Process().children() if p.name() == "jail-server"]
    server.kill()
    assert jail.run(["echo", "again"]).stdout == b"again\n"


def test_the_duration_leaves_out_the_time_that_a_callback_took_after_the_end(ws):
    def until_long_after(_):
        assert eventually((ws / "ended").exists)
        time.sleep(3)

    with jail.Jail("dev") as j:
        began = time.monotonic()
        done = j.run(["sh", "-c", "echo; sleep 0.3; : > ended"], on_stdout=until_long_after)
        assert 0 < done.duration < time.monotonic() - began - 1
