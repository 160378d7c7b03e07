"""`jail learn`: from what a command was refused to a profile that grants it."""
