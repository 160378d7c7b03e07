"""Why a command failed, and what would let it succeed: hints, `why` and `--explain`."""
