"""Memory, CPU, process and disk limits: by a cgroup, or else by a watchdog.

It uses cgroup v2 where that is delegated, v1 where it is writable, and otherwise rlimits and the
watchdog. The watchdog throttles CPU by stopping and continuing the jail, since an affinity mask
would allow only whole CPUs, and perhaps busy ones. `RLIMIT_AS` is not used, since Node and the JVM
reserve far more than they touch. The OOM killer takes commands before the launcher. If it takes
the launcher too, the whole jail ends, and jail reports memory as the cause.

A sleeping jail is not sampled: server/activity.py wakes its launcher when a process has run. If
that is 0.2 s late, the launcher goes back to sampling.
"""
