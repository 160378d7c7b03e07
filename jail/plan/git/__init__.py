"""What a plan needs to know about git. Start at planning.py. Private."""
