"""Boot the guests, one at a time, and run the tests in them: see docs/contributing.md."""

import argparse
import shlex
import sys
import time

import machines

MODES = sorted({mode for guest in machines.GUESTS.values() for mode in guest.modes})
# With --quick, this mode of each guest runs only the promises that depend on the mode: limits and
# lifetime. Every promise still runs in each guest, and in each mode.
QUICK_IN = {"debian12": "login", "debian13": "service"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guest", action="append", choices=machines.GUESTS)
    parser.add_argument("--mode", action="append", choices=MODES)
    parser.add_argument("--quick", action="store_true", help="see QUICK_IN")
    parser.add_argument("pytest", nargs="*", help="after --, pytest's arguments, such as -k cpu")
    given = parser.parse_args()
    verdicts = {}
    for guest in given.guest or machines.GUESTS:
        modes = [mode for mode in machines.GUESTS[guest].modes if mode in (given.mode or MODES)]
        if not modes:
            continue
        if given.quick:
            modes = [f"{mode}:quick" if mode == QUICK_IN.get(guest) else mode for mode in modes]
        print(f"== {guest}", flush=True)
        inside = ["python3", "tests/guest/inside.py", ",".join(modes), *given.pytest]
        began = time.monotonic()
        status = machines.boot(guest, shlex.join(inside))
        verdicts[guest] = status, time.monotonic() - began
    if not verdicts:
        parser.error("none of these guests has such a mode")
    for guest, (status, seconds) in verdicts.items():
        print(f"{guest}: {'FAILED' if status else 'passed'} in {seconds:.0f} s")
    return int(any(status for status, _ in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
