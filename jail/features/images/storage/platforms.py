"""Whether this machine can run an image, by the platform that OCI says it is for."""

import functools
import os
import re
from typing import Any

from jail.errors import JailError

_MACHINE = os.uname().machine
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(_MACHINE, _MACHINE)

# What each variant needs beyond the one before it, in the words of /proc/cpuinfo.
_VARIANTS = {
    "amd64": {
        "v1": "",
        "v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
        "v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
        "v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
    },
    "arm64": {
        "v8": "",
        "v8.1": "atomics asimdrdm crc32",
        "v8.2": "dcpop",
        "v8.3": "fcma jscvt lrcpc",
        "v8.4": "flagm ilrcpc uscat",
        "v8.5": "flagm2 frint sb",
        "v9": "sve2",
    },
}.get(ARCHITECTURE, {})


@functools.cache
def _cpu_flags() -> set[str]:
    with open("/proc/cpuinfo") as file:
        found = re.search(r"^(?:flags|Features)\s*:(.*)", file.read(), re.MULTILINE)
    return set(found[1].split() if found else ())


def _variant(platform: Any) -> str:
    return str(platform.get("variant") or "").removesuffix(".0")


def name(platform: Any) -> str:
    parts = platform.get("os") or "linux", platform.get("architecture") or ARCHITECTURE
    return "/".join(filter(None, [*parts, _variant(platform)]))


def runs_here(platform: Any) -> bool:
    """`platform` is an index's, or a configuration."""
    if name(platform).split("/")[:2] != ["linux", ARCHITECTURE]:
        return False
    if not (wanted := _variant(platform)):
        return True
    for variant, flags in _VARIANTS.items():
        if not _cpu_flags().issuperset(flags.split()):
            return False
        if variant == wanted:
            return True
    # A build for another architecture may leave in the variant of the builder's own.
    return wanted in ("v7", "v8") and ARCHITECTURE == "amd64"


def foreign(platforms: str) -> JailError:
    here = f"linux/{ARCHITECTURE}"
    if best := [v for v in _VARIANTS if here + "/" in platforms and runs_here({"variant": v})]:
        here += f"/{best[-1]}"
    return JailError(f"it is for {platforms:.200}, and this machine is {here}")
