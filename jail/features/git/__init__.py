"""Git in a jail: a private repository over each of the host's, and held directories.

Git obeys many files in `.git`, and each version adds more, so no list of protected files can be
complete. jail mounts another repository over the whole directory. That one borrows the host's
objects, read-only.

- The host's git never runs unconfined in it. A sandboxed git lists its refs and index and serves a
  fetch, so the exchange needs no code for reftable, SHA-256 or split indexes.
- jail stores each side's state at the last exchange, which tells who changed what. It updates a
  host's ref only if that still has the value that it read.
- To take over a repository that a running command made, jail pauses the commands, moves the `.git`
  and mounts it back. A copy would break their open files.
- The host's `git status` enters every submodule. So one reaches the host only once its path is
  pinned, and holds a checked repository or a stand-in.
- Jails with the same workspace, home and view of its files share their private repositories, and
  rely on git's own locks.

storage/trees.py      one look at the writable trees, which calls all of the rest
storage/survey.py     which repositories are the user's, and making a jail's afresh
storage/private.py    one private repository, and the order in which things cross
storage/*_exchange.py and operation.py    how each kind crosses, and what may
storage/held.py       the jail's copies of hooks, and of agents' and editors' settings
storage/login_covers.py    what a jail reads of a repository that has no private one
storage/review.py     what waits for `jail apply`
"""
