"""A staged jail beside a host that goes on working."""

import subprocess
import time

import jail

GIT = 'git() { command git -c user.name=Test -c user.email=test@example.com "$@"; }; '


def on_host(script):
    time.sleep(0.02)  # File times move in ticks.
    subprocess.run(["sh", "-ec", GIT + script], check=True, stdout=subprocess.DEVNULL)
    time.sleep(0.02)


def staged(script, during="true", after="true"):
    with jail.Jail("dev", stage=True) as j:
        j.run(["sh", "-ec", GIT + script], check=True)
        on_host(during)
    on_host(after)
    return jail.Stage(j.stage)
