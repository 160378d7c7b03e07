"""Keeping files hidden or protected inside a grant, while the host edits them."""
