"""What jail's processes share. Private."""
