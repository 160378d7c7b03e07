"""The processes that build and watch a jail. None of this runs in the caller. Private.

    caller ── fork server ─┬─ bwrap ── init (pid 1) ── holder (pid 2)
                           └─ launcher ── commands, born in the jail's namespaces

The fork server is unconfined and holds no secrets. For each jail it starts bubblewrap and forks a
launcher, answers the filter's notifications, and clears up however the jail ended. The launcher
builds the jail, confines itself and spawns each command. It stays outside the pid namespace, so no
command can see or signal it. If any of these dies, the whole jail ends.
"""
