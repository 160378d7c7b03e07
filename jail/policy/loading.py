"""Profiles by name or path, for the rest of jail."""

from jail.policy.layers import available, read_limited
from jail.policy.profile import Profile

__all__ = ["available", "load", "read_limited"]

load = Profile.load
