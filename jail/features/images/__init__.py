"""Images and scratch workspaces: the store, a jail's writable layer, snapshots and forks."""
