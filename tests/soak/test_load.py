import asyncio
import contextlib
import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import jail

pytestmark = pytest.mark.timeout(3600)


def resident_memory(with_launchers):
    """Of the caller, its fork server and an open jail's launcher, but not of a dying one."""
    family = (psutil.Process(), *psutil.Process().children(recursive=with_launchers))
    total = 0
    for process in family:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def growth(work, times):
    """Of all our processes together, after the first tenth has warmed them up."""
    for number in range(times):
        if number == times // 10:
            early = resident_memory(work is not jail.run)
        assert work(["echo", str(number)]).stdout == b"%d\n" % number
    return resident_memory(work is not jail.run) - early


def test_fresh_jails_leave_nothing(count, nothing_left):
    grown = growth(jail.run, count(100, 10_000))
    nothing_left()
    assert grown < 8 << 20


def test_commands_in_an_open_jail_leave_nothing(count, nothing_left):
    with jail.Jail("dev") as j:
        assert growth(j.run, count(1000, 100_000)) < 8 << 20
        assert j.run(["sh", "-c", "echo /proc/[0-9]*"]).stdout.count(b"/proc") == 3
    nothing_left()


@pytest.fixture
def many(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield count(20, 200)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def own_text(number):
    return b"%d " % number * 20_000


def test_many_jails_at_once_from_threads(many, nothing_left):
    def drive(number):
        jails[number].write_file("/tmp/own", own_text(number))
        return {jails[number].run(["cat", "/tmp/own"], timeout=300).stdout for _ in range(5)}

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(many) as threads:
        jails = list(map(stack.enter_context, threads.map(lambda _: jail.Jail(), range(many))))
        assert list(threads.map(drive, range(many))) == [{own_text(n)} for n in range(many)]
    nothing_left()


def test_many_jails_at_once_from_asyncio(many, nothing_left):
    async def drive(number, all_open):
        async with jail.AsyncJail(timeout=300) as j:
            await all_open.wait()
            return {(await j.run(["cat"], input=own_text(number))).stdout for _ in range(5)}

    async def everything():
        all_open = asyncio.Barrier(many)
        return await asyncio.gather(*(drive(number, all_open) for number in range(many)))

    assert asyncio.run(everything()) == [{own_text(n)} for n in range(many)]
    nothing_left()
