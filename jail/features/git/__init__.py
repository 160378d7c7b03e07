"""Git in a jail: a private repository over each of the host's, and held directories.

storage/trees.py      one look at the writable trees, which calls all of the rest
storage/survey.py     which repositories are the user's, and making a jail's afresh
storage/private.py    one private repository, and the order in which things cross
storage/*_exchange.py and operation.py    how each kind crosses, and what may
storage/held.py       the jail's copies of hooks, and of agents' and editors' settings
storage/review.py     what waits for `jail apply`
"""
