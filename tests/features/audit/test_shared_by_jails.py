"""What a user's jails share: the audit log's lock, the proxy's loop and the descriptors."""

import concurrent.futures
import fcntl
import gc
import itertools
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
from support import PROXIED_CURL, PYTHON, eventually, sh

import jail
from jail.features.audit.storage import log, reading
from jail.features.network.plan import egress as network


@pytest.fixture
def folder(home):
    return home / ".local/state/jail/audit"


def in_own_process(code, *arguments):
    """For what could hang, or ruin the proxy's loop for later tests."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, done.stderr
    return done


STOPS_IN_A_RECORD = """
import os, signal, jail
from jail.features.audit.storage import log
def stopping(fd):
    log.Head.read = read
    os.kill(os.getpid(), signal.SIGSTOP)
    return read(fd)
read, log.Head.read = log.Head.read, stopping
jail.run(["true"])
"""
WAITS_FOR_IT = """
import concurrent.futures, sys, jail
def attempt(work):
    try:
        return work()
    except jail.SetupError as error:
        return error
with jail.Jail("dev") as j, concurrent.futures.ThreadPoolExecutor(8) as pool:
    print(*pool.map(attempt, [lambda: j.run(["touch", "ran"])] * 8), sep="\\n")
"""


def test_a_stopped_holder_of_the_audit_lock_is_named(cli, ws):
    holder = subprocess.Popen([sys.executable, "-c", STOPS_IN_A_RECORD])
    with holder, concurrent.futures.ThreadPoolExecutor() as pool:
        os.waitpid(holder.pid, os.WUNTRACED)
        try:
            reader = pool.submit(cli, "audit", "check")
            said = in_own_process(WAITS_FOR_IT).stdout.splitlines()
            said.append(reader.result().stderr)
        finally:
            holder.send_signal(signal.SIGCONT)
    assert [f"`kill -CONT {holder.pid}`" in line for line in said] == [True] * 9, said
    assert not (ws / "ran").exists() and holder.returncode == 0
    assert sh("true").exit_code == 0 and cli("audit", "check").stdout == "ok: 4 records\n"


def interrupted_at(step, work):
    """Raises KeyboardInterrupt before that bytecode of the audit package. False if it has fewer."""
    steps, fired = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(os.path.dirname(log.__file__)):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == step:
            fired.append(step)
            raise KeyboardInterrupt
        return trace

    sys._getframe().f_trace_opcodes = True  # Python 3.12 needs this before settrace.
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return bool(fired)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # A destructor may have to close a file.
@pytest.mark.parametrize("segment_bytes", [1 << 20, 1], ids=["appending", "rotating"])
def test_an_interrupt_at_any_bytecode_of_a_record_does_no_harm(
    tmp_path, monkeypatch, segment_bytes
):
    monkeypatch.setattr(log, "SEGMENT_BYTES", segment_bytes)
    monkeypatch.setattr(log, "SEGMENTS", 3)
    # pytest would keep an interrupt that lands in a finalizer, and with it that frame's files.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    writer, body = log.Log(str(tmp_path)), log.fields(action="test")
    writer.append(body)
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    for step in itertools.count():
        if not interrupted_at(step, lambda: writer.append(body)):
            break
        with open(tmp_path / "audit/head") as head:
            fcntl.flock(head, fcntl.LOCK_EX | fcntl.LOCK_NB)
        other = threading.Thread(target=writer.append, args=[body], daemon=True)
        other.start()
        other.join(10)
        assert not other.is_alive(), step
        writer.append(body)
        assert len(os.listdir("/proc/self/fd")) <= descriptors, step
        if segment_bytes == 1:  # Rotation would soon drop the evidence.
            assert problems(tmp_path) == [], step
    assert step > 100 and problems(tmp_path) == []


def problems(state_dir):
    with reading.Reader(str(state_dir)) as reader:
        chain = reading.Chain(reader.head)
        for line in reader.lines():
            chain.feed(line)
    chain.finish()
    return chain.problems


BAD_CALLBACK = """
import sys, threading, jail
option, fault, allowed, other = sys.argv[1:]
entered, release = threading.Event(), threading.Event()
def callback(*_):
    entered.set()
    if fault == "slow":
        release.wait(20)
    elif fault == "exits":
        sys.exit("canary")
    else:
        raise StopIteration("canary")
def fetch(host, **more):
    curl = ["curl", "--noproxy", "none", "-sm5", "-o/dev/null", "-w%{http_code}", f"{host}/hello"]
    print(jail.run(curl, "dev", allow_host=[allowed], **more).stdout.decode())
first = threading.Thread(target=fetch, args=[other], kwargs={option: callback})
first.start()
entered.wait(20)
fetch(allowed)
release.set()
first.join()
"""


@pytest.mark.parametrize("fault", ["slow", "raises", "exits"])
@pytest.mark.parametrize("option", ["on_alert", "ask"])
def test_a_bad_callback_affects_no_other_jail(serve, option, fault):
    done = in_own_process(BAD_CALLBACK, option, fault, serve().host, serve().host)
    assert sorted(done.stdout.split()) == ["200", "403"]
    if fault != "slow":
        assert f"the {option} callback failed" in done.stderr and "canary" in done.stderr


@pytest.mark.parametrize(
    ("curl", "said"), [(PROXIED_CURL, "audit log"), ("curl", "(7)")], ids=["proxy", "gateway"]
)
def test_traffic_that_cannot_be_recorded_is_stopped_and_explained(
    serve, folder, ws, caplog, curl, said
):
    server = serve()
    fetch = f"{curl} -sS {server.url}/hello >out 2>&1; mv out said"
    script = f"until [ -e go ]; do sleep 0.02; done; {fetch}; sleep 60"
    with jail.Jail("dev", allow_host=[server.host]) as j, j.spawn(["sh", "-c", script]):
        (folder / "audit.jsonl").unlink()
        (folder / "audit.jsonl").mkdir()
        (ws / "go").touch()
        eventually((ws / "said").exists, patience=10)
    assert said in (ws / "said").read_text() and server.seen == []
    assert "was not passed on: cannot write the audit log" in caplog.text


MANY_CONNECTIONS = """
import contextlib, json, os, resource, socket, sys, time, jail
python, limit, jails, each = sys.argv[1], *map(int, sys.argv[2:5])
busy, quiet = sys.argv[5:]
resource.setrlimit(resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
client = f'''
import socket, time
held = [socket.create_connection(("127.0.0.1", {busy})) for _ in range({each})]
print(flush=True)
time.sleep(60)
'''
with contextlib.ExitStack() as stack:
    opened = [stack.enter_context(jail.Jail("dev", allow_port=[int(busy)])) for _ in range(jails)]
    commands = [stack.enter_context(j.spawn([python, "-c", client])) for j in opened]
    for command in commands:
        command.stdout.readline()
    time.sleep(1)
    for file in [open(os.devnull) for _ in range(300)]:
        file.close()
    fetched = jail.run(["curl", "-sm5", f"http://{quiet}/hello"], "dev", allow_host=[quiet])
    for command in commands:
        command.kill()
        command.wait()
    denials = {str(denial) for command in commands for denial in command.result.denials}
print(json.dumps([fetched.stdout.decode(), list(denials)]))
"""


@pytest.mark.parametrize(
    ("limit", "jails", "each", "hint"),
    [(1024, 4, 128, "ulimit -n"), (4096, 4, 128, None), (2048, 1, 130, "several jails")],
)
def test_connections_leave_the_caller_its_descriptors(
    listener, serve, folder, limit, jails, each, hint
):
    listener.listen(1024)
    port = listener.getsockname()[1]
    done = in_own_process(MANY_CONNECTIONS, PYTHON, limit, jails, each, port, serve().host)
    fetched, denials = json.loads(done.stdout)
    records = map(json.loads, (folder / "audit.jsonl").read_text().splitlines())
    caps = [record["hint"] for record in records if record["target"] == "connections"]
    assert fetched == "hello"
    if hint:
        assert any(hint in denial for denial in denials) and any(hint in cap for cap in caps)
    else:
        assert denials == caps == []


def test_an_empty_bundle_trusts_no_server(serve, profile, monkeypatch):
    server = serve(tls=True)
    monkeypatch.setenv("TOKEN", "canary-value")
    granted = profile(f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{server.host}"]')
    script = f'curl -s -H "Authorization: $TOKEN" {server.url}/hello'
    with monkeypatch.context() as patch:
        patch.setattr(network, "_bundle", lambda *_: "")
        result = sh(script, granted)
    assert server.seen == [] and "not trusted" in result.denials[0].rule
    assert sh(script, granted, env={"PLANNED": "anew"}).stdout == "hello"
