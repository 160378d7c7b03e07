"""Why a command failed, and what would let it succeed. A run that succeeds imports none of this."""
