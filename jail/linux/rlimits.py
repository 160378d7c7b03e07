"""Resource limits, one of which serves as a tag that tells a jail's commands apart."""

import resource

TAG = 10  # RLIMIT_LOCKS, which the resource module does not name. See confined/processes.py.


def tag_of(pid: int) -> int:
    return resource.prlimit(pid, TAG)[1]


def raise_open_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def lower(kind: int, value: int | None) -> None:
    if value is not None:
        ceiling = resource.getrlimit(kind)[1]
        value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(kind, (value, value))
