"""Memory, CPU, process and disk limits: by a cgroup, or else by a watchdog."""
