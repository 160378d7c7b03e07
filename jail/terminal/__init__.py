"""What every subcommand shares: options, words on the terminal, and a command's streams."""
