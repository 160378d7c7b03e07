"""The fork server, which is unconfined and holds no secrets. Private.

    owner ── fork server ─┬─ bwrap ── init (pid 1) ── holder (pid 2)
                          └─ launcher ── commands, born in the jail's namespaces

For each jail it starts bubblewrap and forks a launcher, answers the filter's notifications, keeps
the covers in place, and clears up however the jail ended. If any of these processes dies, the
whole jail ends.
"""
