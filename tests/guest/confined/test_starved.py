"""The launcher shares the jail's cgroup, so the OOM killer can take it too."""

from pathlib import Path

import psutil
import pytest
from support import eventually, marker, sleeping

import jail
from jail.launcher import delegation


@pytest.mark.parametrize("cause", ["memory", "signaled"])
def test_a_launchers_death_is_put_down_to_its_cause(cause):
    mark = marker()
    with jail.Jail("dev") as j, j.spawn(["sleep", mark]) as process:
        launcher = eventually(lambda: sleeping(mark))[0].parent()
        assert launcher.name() == "jail-launcher"
        if cause == "memory":
            launcher.suspend()  # Or it might still report the command's death itself.
            assert eventually(lambda: launcher.status() == psutil.STATUS_STOPPED)
            cgroup = delegation.words(f"/proc/{launcher.pid}/cgroup")[-1].removeprefix("0::")
            assert cgroup.endswith(f"-{launcher.pid}")
            Path(f"/sys/fs/cgroup{cgroup}/memory.max").write_text("0")
        else:
            launcher.kill()
        assert process.wait() == 137
    assert process.result.status == cause
    assert [denial.target for denial in process.result.denials] == ["memory"] * (cause == "memory")
