import asyncio
import threading

import pytest
from support import eventually

from jail.features.network.owner.workers import Workers

pytestmark = pytest.mark.no_jail


def test_a_thread_is_reused_until_the_close_and_a_stuck_one_holds_up_nothing():
    threads, release = [], threading.Event()

    def note():
        threads.append(threading.current_thread())
        return True

    async def main():
        workers = Workers()
        stuck = workers.start(lambda: note() and release.wait(20))
        for _ in range(10):
            assert await workers.start(note)
        assert not stuck.done()
        workers.close()
        release.set()
        assert await stuck

    asyncio.run(main())
    assert len(set(threads)) == 2
    assert eventually(lambda: not any(thread.is_alive() for thread in threads))
