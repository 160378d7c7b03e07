"""`jail doctor`: what this host can enforce, and the fix for each gap."""
