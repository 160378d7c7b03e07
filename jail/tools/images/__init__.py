"""Bringing images into the store, and writing them out."""
