"""Subcommands that no jail needs in order to run, each whole in one place. Private."""
