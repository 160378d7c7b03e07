"""Images and scratch workspaces: the store, a jail's writable layer, snapshots and forks.

Root on an image is the caller, in a second user namespace whose capabilities reach no mount. The
launcher loads Landlock and the filter while it still has `CAP_SYS_ADMIN`, so it needs no
`no_new_privs`, and `sudo` works. In the host's directories only root may make a directory, so that
jail can always enter and rename each one.
"""
