"""The processes that build and watch a jail. None of this runs in the caller. Private.

    caller ── fork server ── launcher ── bwrap ── init (pid 1) ── holder (pid 2)
                                └── commands, born in the jail's namespaces

The fork server is unconfined and holds no secrets. It forks one launcher a jail, answers the
filter's notifications, and clears up after a launcher however that ended. The launcher builds the
jail, confines itself and spawns each command. It stays outside the pid namespace, so no command
can see or signal it. If any of these dies, everything to its right is killed.
"""
