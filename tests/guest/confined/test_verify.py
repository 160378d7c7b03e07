import json
import subprocess
from pathlib import Path

import pytest
from support import JAIL

from jail import places

SHIPPED = sorted(path.stem for path in Path(places.shipped_profiles()).glob("*.toml"))


@pytest.mark.parametrize("name", SHIPPED)
def test_verify_passes_for_every_shipped_profile(name):
    done = subprocess.run([*JAIL, "verify", "-p", name, "--json"], capture_output=True, text=True)
    assert done.stdout, done.stderr
    checks = json.loads(done.stdout)["checks"]
    failed = [check for check in checks if check["verdict"] not in ("held", "granted")]
    assert checks and not failed, "\n".join(map(str, failed))
    assert done.returncode == 0
