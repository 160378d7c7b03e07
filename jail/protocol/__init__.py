"""The typed messages between jail's processes, and all that those share. Private."""
