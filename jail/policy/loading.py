"""Profiles by name or path, for the rest of jail."""

from jail.policy.layers import MAX_BYTES, available, read_limited
from jail.policy.profile import Profile

__all__ = ["MAX_BYTES", "available", "load", "read_limited"]

load = Profile.load
