"""`jail.Profile`, which a caller gets as a finished dataclass."""

from jail.policy import deferred
from jail.policy.profile import Profile

__all__ = ["Profile"]

deferred.build(Profile)
