"""SHA-256 for short texts. `hashlib` loads OpenSSL, which takes longer than hashing them."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hashlib import sha256
else:
    try:
        if sys.version_info >= (3, 12):
            from _sha2 import sha256
        else:
            from _sha256 import sha256
    except ImportError:  # Some builds of Python leave hashing to OpenSSL alone.
        from hashlib import sha256

__all__ = ["sha256"]
