"""The command line: the only place that prints or exits. Private."""
