"""Homes that last from one jail to the next."""
