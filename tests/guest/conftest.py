"""These tests make units and accounts' sessions, so they exist only inside a guest."""

import os

collect_ignore = [] if "TEST_GUEST" in os.environ else ["apparmor", "confined", "units"]
